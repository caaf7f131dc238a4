#include "dialects/dist/Syntax.h"

#include "program/Validate.h"

#include "mlir/IR/DialectImplementation.h"

#include <format>

using namespace mlir;

namespace meshwright::dist {

static constexpr auto kSquareBrackets = AsmParser::Delimiter::Square;

template <typename List>
static ParseResult parseIntegers(AsmParser &parser, List &list) {
  return parser.parseCommaSeparatedList(kSquareBrackets, [&] {
    return parser.parseInteger(list.emplace_back());
  });
}

static std::optional<ReductionKind> parseOptionalReduction(AsmParser &parser) {
  for (ReductionKind kind :
       {ReductionKind::Sum, ReductionKind::Max, ReductionKind::Min})
    if (succeeded(parser.parseOptionalKeyword(getDisplayName(kind))))
      return kind;
  return std::nullopt;
}

//===----------------------------------------------------------------------===//
// Meshes
//===----------------------------------------------------------------------===//

MeshAttr parseMesh(AsmParser &parser) {
  SMLoc location = parser.getCurrentLocation();
  StringAttr name;
  std::vector<std::string> axisNames;
  Shape shape;
  std::vector<int64_t> ranks;
  int64_t microBatchCount = 1;
  auto parseAxis = [&] {
    return failure(parser.parseString(&axisNames.emplace_back()) ||
                   parser.parseEqual() ||
                   parser.parseInteger(shape.emplace_back()));
  };
  if (parser.parseSymbolName(name) ||
      parser.parseCommaSeparatedList(kSquareBrackets, parseAxis) ||
      (succeeded(parser.parseOptionalKeyword("ranks")) &&
       parseIntegers(parser, ranks)) ||
      (succeeded(parser.parseOptionalKeyword("micro_batches")) &&
       parser.parseInteger(microBatchCount)))
    return {};
  auto verified = Mesh::verify(axisNames, shape, ranks);
  if (microBatchCount < 1 || microBatchCount > program::kMaxMicroBatches)
    verified = std::unexpected(
        std::format("has {} micro-batches; expected 1 to {}", microBatchCount,
                    program::kMaxMicroBatches));
  if (!verified) {
    parser.emitError(location)
        << "mesh @" << name.getValue() << " " << verified.error();
    return {};
  }
  return buildMeshAttr(parser.getContext(), name, axisNames, shape, ranks,
                       microBatchCount);
}

void printMesh(AsmPrinter &printer, const Mesh &mesh) {
  printer.printSymbolName(mesh.getName());
  printer << " [";
  llvm::interleaveComma(llvm::seq(mesh.getNumAxes()), printer, [&](Axis axis) {
    printer.printString(mesh.getDisplayName(axis));
    printer << " = " << mesh.getAxisSize(axis);
  });
  printer << "] ranks [" << mesh.getRanks() << "]";
  if (mesh.getAxisSize(kMicroBatchAxis) > 1)
    printer << " micro_batches " << mesh.getAxisSize(kMicroBatchAxis);
}

Attribute MeshAttr::parse(AsmParser &parser, Type) {
  if (parser.parseLess())
    return {};
  MeshAttr mesh = parseMesh(parser);
  return !mesh || parser.parseGreater() ? MeshAttr() : mesh;
}

void MeshAttr::print(AsmPrinter &printer) const {
  printer << "<";
  printMesh(printer, getValue());
  printer << ">";
}

//===----------------------------------------------------------------------===//
// Placements
//===----------------------------------------------------------------------===//

static ParseResult parseShard(AsmParser &parser, Placement &placement) {
  placement.kind = Placement::Kind::Shard;
  if (parser.parseLParen() || parser.parseInteger(placement.dim))
    return failure();
  while (succeeded(parser.parseOptionalComma())) {
    if (succeeded(parser.parseOptionalKeyword("order"))) {
      if (parser.parseInteger(placement.order))
        return failure();
    } else if (parser.parseKeyword("factor", " or 'order'") ||
               parser.parseInteger(placement.factor) ||
               parser.parseKeyword("of") ||
               parseIntegers(parser, placement.factors)) {
      return failure();
    } else if (placement.factors.empty()) {
      return parser.emitError(parser.getNameLoc(),
                              "expected at least one factor after 'of'");
    }
  }
  return parser.parseRParen();
}

static ParseResult parsePartial(AsmParser &parser, Placement &placement) {
  placement.kind = Placement::Kind::Partial;
  if (failed(parser.parseOptionalLParen()))
    return success();
  std::optional<ReductionKind> kind = parseOptionalReduction(parser);
  if (!kind)
    return parser.emitError(parser.getCurrentLocation(),
                            "expected 'sum', 'max' or 'min'");
  placement.reduction = *kind;
  return parser.parseRParen();
}

static ParseResult parsePlacement(AsmParser &parser, Placement &placement) {
  if (succeeded(parser.parseOptionalKeyword("shard")))
    return parseShard(parser, placement);
  if (succeeded(parser.parseOptionalKeyword("partial")))
    return parsePartial(parser, placement);
  return parser.parseKeyword("replicate",
                             ", 'shard(d)' or 'partial(sum|max|min)'");
}

Attribute PlacementAttr::parse(AsmParser &parser, Type) {
  Placement placement;
  if (parser.parseLess() || parsePlacement(parser, placement) ||
      parser.parseGreater())
    return {};
  return get(parser.getContext(), placement);
}

void PlacementAttr::print(AsmPrinter &printer) const {
  printer << "<" << toString(getValue()) << ">";
}

ParseResult parsePlacements(AsmParser &parser, ArrayAttr &placements) {
  SmallVector<Attribute> list;
  ParseResult result = parser.parseCommaSeparatedList(kSquareBrackets, [&] {
    Placement placement;
    ParseResult parsed = parsePlacement(parser, placement);
    list.push_back(PlacementAttr::get(parser.getContext(), placement));
    return parsed;
  });
  placements = ArrayAttr::get(parser.getContext(), list);
  return result;
}

void printPlacements(AsmPrinter &printer, Operation *, ArrayAttr placements) {
  printer << "[";
  llvm::interleaveComma(
      toPlacements(placements), printer,
      [&](const Placement &placement) { printer << toString(placement); });
  printer << "]";
}

//===----------------------------------------------------------------------===//
// Strategies
//===----------------------------------------------------------------------===//

FailureOr<llvm::APFloat> parseDouble(AsmParser &parser) {
  double value = 0;
  if (parser.parseFloat(value))
    return failure();
  return llvm::APFloat(value);
}

void printDouble(AsmPrinter &printer, const llvm::APFloat &value) {
  std::string text = std::format("{}", value.convertToDouble());
  // MLIR's lexer requires a decimal point.
  if (!text.contains('.'))
    text.insert(std::min(text.find('e'), text.size()), ".0");
  printer << text;
}

Attribute PlaceRuleAttr::parse(AsmParser &parser, Type) {
  SMLoc location = parser.getCurrentLocation();
  std::string match;
  StringAttr meshName;
  ArrayAttr placements;
  if (parser.parseLess() || parser.parseString(&match) ||
      (succeeded(parser.parseOptionalKeyword("on")) &&
       parser.parseSymbolName(meshName)) ||
      parsePlacements(parser, placements) || parser.parseGreater())
    return {};
  return parser.getChecked<PlaceRuleAttr>(
      location, parser.getContext(),
      StringAttr::get(parser.getContext(), match),
      meshName ? FlatSymbolRefAttr::get(meshName) : nullptr, placements);
}

void PlaceRuleAttr::print(AsmPrinter &printer) const {
  printer << "<" << getMatch() << " ";
  if (getMesh())
    printer << "on " << getMesh() << " ";
  printPlacements(printer, nullptr, getPlacements());
  printer << ">";
}

//===----------------------------------------------------------------------===//
// Layouts
//===----------------------------------------------------------------------===//

Attribute LayoutAttr::parse(AsmParser &parser, Type) {
  MeshAttr mesh;
  if (parser.parseLess() || parser.parseAttribute(mesh) || parser.parseComma())
    return {};
  Layout layout{&mesh.getValue(), {}, {}};
  Axes parsedAxes;
  auto parseAxis = [&]() -> ParseResult {
    SMLoc location = parser.getCurrentLocation();
    std::string name;
    if (parser.parseString(&name))
      return failure();
    std::optional<Axis> axis = layout.mesh->findAxis(name);
    if (!axis || llvm::is_contained(parsedAxes, *axis))
      return parser.emitError(location)
             << "axis \"" << name << "\" is "
             << (axis ? "used twice in a layout on" : "not an axis of")
             << " mesh @" << layout.mesh->getName();
    parsedAxes.push_back(*axis);
    return success();
  };
  int64_t remainingCapacity = program::kMaxSize;
  auto parseDimension = [&]() -> ParseResult {
    Dimension dimension;
    do {
      Factor &factor = dimension.emplace_back();
      size_t firstAxisIndex = parsedAxes.size();
      if (parser.parseInteger(factor.size) ||
          parser.parseCommaSeparatedList(AsmParser::Delimiter::OptionalSquare,
                                         parseAxis))
        return failure();
      if (factor.size < 1)
        return parser.emitError(parser.getNameLoc())
               << "layout has a factor of size " << factor.size
               << "; expected at least 1";
      remainingCapacity /= factor.size;
      if (remainingCapacity == 0)
        return parser.emitError(parser.getNameLoc(),
                                "layout exceeds the limit of 2^48 elements");
      factor.axes.assign(parsedAxes.begin() + firstAxisIndex, parsedAxes.end());
    } while (succeeded(parser.parseOptionalStar()));
    layout.dims.push_back(simplifyDimension(dimension, *layout.mesh));
    return success();
  };
  if (parser.parseCommaSeparatedList(kSquareBrackets, parseDimension))
    return {};
  while (succeeded(parser.parseOptionalComma())) {
    ReductionKind kind =
        parseOptionalReduction(parser).value_or(ReductionKind::Sum);
    if (parseAxis())
      return {};
    layout = layout.withPartial(parsedAxes.back(), kind);
  }
  return parser.parseGreater() ? LayoutAttr()
                               : get(parser.getContext(), layout);
}

void LayoutAttr::print(AsmPrinter &printer) const {
  const Layout &layout = getValue();
  auto printAxis = [&](Axis axis) {
    printer.printString(layout.mesh->getDisplayName(axis));
  };
  auto printFactor = [&](const Factor &factor) {
    printer << factor.size;
    if (factor.axes.empty())
      return;
    printer << " [";
    llvm::interleaveComma(factor.axes, printer, printAxis);
    printer << "]";
  };
  printer << "<" << MeshAttr::get(getContext(), *layout.mesh) << ", [";
  llvm::interleaveComma(layout.dims, printer, [&](const Dimension &dimension) {
    llvm::interleave(dimension, printer, printFactor, " * ");
  });
  printer << "]";
  for (Partial partial : layout.partials) {
    printer << ", " << getDisplayName(partial.kind) << " ";
    printAxis(partial.axis);
  }
  printer << ">";
}

} // namespace meshwright::dist
