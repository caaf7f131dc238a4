#include "dialects/dist/Dist.h"

#include "dialects/dist/Syntax.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace meshwright::dist {

LayoutAttr getLayoutAttr(Value value) {
  return dyn_cast_if_present<LayoutAttr>(
      cast<RankedTensorType>(value.getType()).getEncoding());
}

Shape getGlobalShape(Value value) {
  if (LayoutAttr layout = getLayoutAttr(value))
    return layout.getValue().getGlobalShape();
  return Shape(cast<RankedTensorType>(value.getType()).getShape());
}

Type getScalarType(Value value) {
  return cast<RankedTensorType>(value.getType()).getElementType();
}

RankedTensorType getTensorType(const Layout &layout, Type elementType) {
  return RankedTensorType::get(
      layout.getGlobalShape(), elementType,
      LayoutAttr::get(elementType.getContext(), layout));
}

Value convertLayout(OpBuilder &builder, Location location, Value value,
                    const Layout &layout) {
  if (getLayout(value) == layout)
    return value;
  return ConvertOp::create(builder, location,
                           getTensorType(layout, getScalarType(value)), value);
}

SmallVector<Placement> toPlacements(ArrayAttr placements) {
  return llvm::map_to_vector(
      placements.getAsRange<PlacementAttr>(),
      [](PlacementAttr placement) { return placement.getValue(); });
}

std::expected<void, std::string>
verifyPlacements(ArrayRef<Placement> placements, const Mesh &mesh,
                 RankedTensorType type) {
  for (const Placement &placement : placements)
    if (placement.kind == Placement::Kind::Partial &&
        type.getElementType().isInteger(1))
      return std::unexpected("makes a tensor of i1 partial; expected an "
                             "integer or floating-point tensor");
  return verifyPlacements(placements, mesh, type.getShape());
}

MeshAttr buildMeshAttr(MLIRContext *context, StringRef name,
                       std::vector<std::string> axisNames, const Shape &shape,
                       std::vector<int64_t> ranks, int64_t microBatchCount) {
  if (ranks.empty())
    llvm::append_range(ranks, llvm::seq(llvm::product_of(shape)));
  return MeshAttr::get(context, Mesh(name.str(), std::move(axisNames), shape,
                                     std::move(ranks), microBatchCount));
}

LogicalResult verifyLayoutChange(Operation *op) {
  Value input = op->getOperand(0), result = op->getResult(0);
  if (!getLayoutAttr(input) || !getLayoutAttr(result))
    return op->emitOpError()
           << "has types " << input.getType() << " and " << result.getType()
           << "; expected a layout in both";
  if (getGlobalShape(input) != getGlobalShape(result) ||
      getScalarType(input) != getScalarType(result))
    return op->emitOpError()
           << "converts " << input.getType() << " to " << result.getType()
           << "; expected the same global shape and element type";
  return success();
}

static LogicalResult verifyAnnotation(Operation *op, FlatSymbolRefAttr name,
                                      ArrayAttr placements,
                                      SymbolTableCollection &symbols) {
  auto mesh = symbols.lookupNearestSymbolFrom<MeshOp>(op, name);
  if (!mesh)
    return op->emitOpError()
           << "names the mesh " << name << ", which no 'dist.mesh' declares";
  auto verified =
      verifyPlacements(toPlacements(placements), mesh.getMesh().getValue(),
                       cast<RankedTensorType>(op->getResult(0).getType()));
  return verified ? success() : op->emitOpError(verified.error());
}

ParseResult MeshOp::parse(OpAsmParser &parser, OperationState &state) {
  MeshAttr mesh = parseMesh(parser);
  if (!mesh)
    return failure();
  OpBuilder builder(parser.getContext());
  build(builder, state, mesh.getValue().getName(), mesh);
  return success();
}

void MeshOp::print(OpAsmPrinter &printer) {
  printer << " ";
  printMesh(printer, getMesh().getValue());
}

namespace {
/// Defines the printed aliases: `#world` for a mesh, and the initials of the
/// placements for a layout, as in `#world_S0_P_`.
struct DistAsmInterface : OpAsmDialectInterface {
  using OpAsmDialectInterface::OpAsmDialectInterface;

  AliasResult getAlias(Attribute attribute, raw_ostream &os) const override {
    if (auto mesh = dyn_cast<MeshAttr>(attribute)) {
      os << mesh.getValue().getName();
      return AliasResult::FinalAlias;
    }
    auto layout = dyn_cast<LayoutAttr>(attribute);
    if (!layout)
      return AliasResult::NoAlias;
    os << layout.getValue().mesh->getName();
    for (const Placement &placement : toPlacements(layout.getValue())) {
      os << "_" << llvm::toUpper(toString(placement).front());
      if (placement.kind == Placement::Kind::Shard)
        os << placement.dim;
    }
    os << "_";
    return AliasResult::FinalAlias;
  }
};
} // namespace
} // namespace meshwright::dist

#include "dialects/dist/DistDialect.cpp.inc"
#include "dialects/dist/DistEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/dist/DistAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/dist/DistOps.cpp.inc"

void meshwright::dist::DistDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/dist/DistAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/dist/DistOps.cpp.inc"
      >();
  addInterfaces<DistAsmInterface>();
}
