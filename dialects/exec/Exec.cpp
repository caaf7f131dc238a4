#include "dialects/exec/Exec.h"

#include "mlir/IR/Builders.h"
#include "mlir/IR/DialectImplementation.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

#include "dialects/exec/ExecDialect.cpp.inc"
#include "dialects/exec/ExecEnums.cpp.inc"
#define GET_ATTRDEF_CLASSES
#include "dialects/exec/ExecAttrs.cpp.inc"
#define GET_OP_CLASSES
#include "dialects/exec/ExecOps.cpp.inc"

namespace meshwright::exec {

void ExecDialect::initialize() {
  addAttributes<
#define GET_ATTRDEF_LIST
#include "dialects/exec/ExecAttrs.cpp.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "dialects/exec/ExecOps.cpp.inc"
      >();
}

Type getScalarType(Value value) { return getElementTypeOrSelf(value); }

int64_t getByteWidth(Type elementType) {
  return (elementType.getIntOrFloatBitWidth() + 7) / 8;
}

bool isZero(Value value) {
  auto constant = value.getDefiningOp<ConstantOp>();
  auto floatValue =
      constant ? dyn_cast<FloatAttr>(constant.getValue()) : nullptr;
  return floatValue && floatValue.getValue().isPosZero();
}

BufferAccessAttr createBufferAccess(MLIRContext *context,
                                    StridedIndexMap indexMap,
                                    RankDependentInt shift) {
  indexMap.offset += std::exchange(shift.constant, 0);
  return BufferAccessAttr::get(
      context, StridedIndexMapAttr::get(context, indexMap),
      shift.isConstant() ? RankDependentIntAttr()
                         : RankDependentIntAttr::get(context, shift));
}

RankDependentInt getStartOffset(BufferAccessAttr bufferAccess) {
  RankDependentInt start = bufferAccess.getShift()
                               ? bufferAccess.getShift().getValue()
                               : RankDependentInt{};
  start.constant += getIndexMap(bufferAccess).offset;
  return start;
}

Attribute StridedIndexMapAttr::parse(AsmParser &parser, Type) {
  int64_t offset = 0;
  Shape sizes, strides;
  if (parser.parseLess() || parser.parseInteger(offset))
    return {};
  while (succeeded(parser.parseOptionalComma()))
    if (parser.parseInteger(sizes.emplace_back()) || parser.parseColon() ||
        parser.parseInteger(strides.emplace_back()))
      return {};
  if (parser.parseGreater())
    return {};
  return get(parser.getContext(),
             StridedIndexMap::getStrided(sizes, strides, offset));
}

void StridedIndexMapAttr::print(AsmPrinter &printer) const {
  printer << "<" << getValue().offset;
  for (StridedIndexMap::Mode mode : getValue().modes)
    printer << ", " << mode.size << " : " << mode.stride;
  printer << ">";
}

Attribute RankDependentIntAttr::parse(AsmParser &parser, Type) {
  RankDependentInt number;
  auto parseTerms = [&](StringRef keyword, std::vector<int64_t> &terms) {
    if (failed(parser.parseOptionalKeyword(keyword)))
      return ParseResult(success());
    return parser.parseCommaSeparatedList(AsmParser::Delimiter::Square, [&] {
      return parser.parseInteger(terms.emplace_back());
    });
  };
  if (parser.parseLess() || parser.parseInteger(number.constant) ||
      parseTerms("rank", number.byRank) ||
      parseTerms("micro_batch", number.byMicroBatch) || parser.parseGreater())
    return {};
  return get(parser.getContext(), number);
}

void RankDependentIntAttr::print(AsmPrinter &printer) const {
  printer << "<" << getValue().constant;
  if (!getValue().byRank.empty())
    printer << " rank [" << ArrayRef(getValue().byRank) << "]";
  if (!getValue().byMicroBatch.empty())
    printer << " micro_batch [" << ArrayRef(getValue().byMicroBatch) << "]";
  printer << ">";
}

} // namespace meshwright::exec
