// Verifies and serializes `exec.grouped_matmul`.

#include "dialects/exec/Exec.h"
#include "dialects/exec/OpChecker.h"

using namespace mlir;

namespace meshwright::exec {

LogicalResult GroupedMatmulOp::verify() {
  OpChecker check(*this);
  if (failed(check.require(getK() > 0 && getN() > 0, "has k = ", getK(),
                           " and n = ", getN(), "; expected positive sizes")))
    return failure();
  int64_t rowCount = getElementCount(getA()) / getK(),
          rowsSize = rowCount * getN(),
          matricesSize = getElementCount(getEnds()) * getK() * getN();
  bool contractsRows = getKind() == GroupKind::Contraction;
  bool hasFp8Operands =
      isFp8(getScalarType(getA())) && isFp8(getScalarType(getB()));
  if (!hasFp8Operands)
    check.requireSameElementType("b", getB(), getA())
        .requireSameElementType("the result", getResult(), getA());
  return check
      .requireEqual<size_t>("the scale count", getScales().size(),
                            hasFp8Operands ? 2 : 0)
      .requireEqual<Type>("the element type of ends", getScalarType(getEnds()),
                          IntegerType::get(getContext(), 32))
      .requireElementCount("a", getA(), rowCount * getK())
      .requireElementCount("b", getB(), contractsRows ? rowsSize : matricesSize)
      .requireElementCount("the result", getResult(),
                           contractsRows ? matricesSize : rowsSize);
}

double GroupedMatmulOp::getFlops() {
  return 2 * static_cast<double>(getMeanRows() * getK()) *
         static_cast<double>(getN());
}

std::optional<Stream> GroupedMatmulOp::getRequiredStream() {
  return Stream::Compute;
}

void GroupedMatmulOp::serialize(CallSerializer &, program::Launch &launch) {
  using Kind = program::GroupedMatmul::Kind;
  launch.call = program::GroupedMatmul{
      getKind() == GroupKind::Contraction ? Kind::Contraction
      : getKind() == GroupKind::Rows      ? Kind::Rows
                                          : Kind::RowsByTransposed,
      getElementCount(getEnds()),
      getElementCount(getA()) / getK(),
      getK(),
      getN(),
      getProgramElementType(getA()),
      getProgramElementType(getB()),
      getProgramElementType(getResult()),
      getMeanRows()};
  // `program::GroupedMatmul` has the result before the scales.
  std::ranges::rotate(std::span(launch.operands).subspan(3),
                      std::span(launch.operands).subspan(3).end() - 1);
}

} // namespace meshwright::exec
