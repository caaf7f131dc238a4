// Verifies, constrains and serializes `exec.matmul` and `exec.append_product`.

#include "dialects/exec/Exec.h"
#include "dialects/exec/OpChecker.h"

using namespace mlir;

namespace meshwright::exec {

LogicalResult MatmulOp::verify() {
  OpChecker check(*this);
  bool hasFp8Operands =
      isFp8(getScalarType(getA())) && isFp8(getScalarType(getB()));
  if (!hasFp8Operands)
    check.requireSameElementType("b", getB(), getA());
  check.requireEqual<size_t>("the scale count", getScales().size(),
                             hasFp8Operands ? 2 : 0);
  for (Value scale : getScales())
    check.requireEqual<Type>(
        "the type of a scale", scale.getType(),
        RankedTensorType::get(1, Float32Type::get(getContext())));
  check
      .require(!getBias() || !getAccumulator(),
               "has both a bias and an accumulator; expected at most one")
      .requireElementCount("a", getA(), getBatch() * getM() * getK())
      .requireElementCount("b", getB(), getBatch() * getK() * getN())
      .requireElementCount("the result", getResult(),
                           getBatch() * getM() * getN());
  if (getBias())
    check.requireSameElementType("the bias", getBias(), getResult())
        .requireElementCount("the bias", getBias(), getN());
  if (getAccumulator())
    check.requireEqual<Type>("the type of the accumulator",
                             getAccumulator().getType(), getType());
  return check;
}

/// Returns the BLAS strides of `batchSize` matrices at `indexMap`, if any.
static std::optional<program::MatrixStrides>
getMatrixStrides(const StridedIndexMap &indexMap, int64_t batchSize,
                 int64_t rowCount, int64_t columnCount, bool mayBeColumnMajor) {
  std::optional<Shape> strides =
      indexMap.getStrides({batchSize, rowCount, columnCount});
  if (!strides)
    return std::nullopt;
  // A dimension of size 1 may be given any stride.
  int64_t batchStride = (*strides)[0], rowStride = (*strides)[1],
          columnStride = (*strides)[2];
  if ((columnCount == 1 || columnStride == 1) &&
      (rowCount == 1 || rowStride >= columnCount))
    return program::MatrixStrides{batchStride, std::max(rowStride, columnCount),
                                  1};
  if (mayBeColumnMajor && (rowCount == 1 || rowStride == 1) &&
      (columnCount == 1 || columnStride >= rowCount))
    return program::MatrixStrides{batchStride, 1,
                                  std::max(columnStride, rowCount)};
  return std::nullopt;
}

std::optional<program::MatrixStrides>
MatmulOp::getStrides(Matrix matrix, const StridedIndexMap &indexMap) {
  std::optional<program::MatrixStrides> strides = getMatrixStrides(
      indexMap, getBatch(), matrix == Matrix::B ? getK() : getM(),
      matrix == Matrix::A ? getK() : getN(), matrix != Matrix::Result);
  if (!strides || getScales().empty())
    return strides;
  auto [outerStride, innerStride] =
      matrix == Matrix::B ? std::pair(strides->column, strides->row)
                          : std::pair(strides->row, strides->column);
  return innerStride == 1 && (outerStride | indexMap.offset) %
                                     program::Matmul::kFp8Alignment ==
                                 0
             ? strides
             : std::nullopt;
}

program::MatrixStrides MatmulOp::getLaunchStrides(Matrix matrix) {
  unsigned position =
      matrix == Matrix::Result ? getNumOperands() : std::to_underlying(matrix);
  return getStrides(matrix, getLaunchIndexMap(*this, position)).value();
}

bool MatmulOp::supportsLayout(unsigned position,
                              const StridedIndexMap &indexMap,
                              const RankDependentInt &shift) {
  if (!getScales().empty() &&
      shift.getCommonDivisor() % program::Matmul::kFp8Alignment != 0)
    return false;
  if (position == getAMutable().getOperandNumber())
    return getStrides(Matrix::A, indexMap).has_value();
  if (position == getBMutable().getOperandNumber())
    return getStrides(Matrix::B, indexMap).has_value();
  if (position == getNumOperands())
    return getStrides(Matrix::Result, indexMap).has_value();
  return indexMap.isContiguous();
}

bool MatmulOp::allowsFastAccumulation() {
  return !getScales().empty() && !getPreciseSums() &&
         getK() <= program::Matmul::kMaxFastAccumulationLength;
}

OpOperand *MatmulOp::getInPlaceOperand() {
  return getAccumulator() ? &getAccumulatorMutable()[0] : nullptr;
}

bool MatmulOp::requiresInPlace() { return getAccumulator() != nullptr; }

double MatmulOp::getFlops() {
  return 2 * static_cast<double>(getElementCount(getResult())) *
         static_cast<double>(getK());
}

// Two concurrent matmuls are no faster than two consecutive ones.
std::optional<Stream> MatmulOp::getRequiredStream() { return Stream::Compute; }

void MatmulOp::serialize(CallSerializer &serializer, program::Launch &launch) {
  launch.call =
      program::Matmul{getBatch(),
                      getM(),
                      getN(),
                      getK(),
                      getProgramElementType(getA()),
                      getProgramElementType(getB()),
                      getProgramElementType(getResult()),
                      getLaunchStrides(Matrix::A),
                      getLaunchStrides(Matrix::B),
                      getLaunchStrides(Matrix::Result),
                      getBias() != nullptr,
                      getAccumulator() != nullptr,
                      serializer.allowsTf32() && getScalarType(getA()).isF32(),
                      allowsFastAccumulation()};
  // `program::Matmul` has the result before the bias and the scales.
  std::ranges::rotate(std::span(launch.operands).subspan(2),
                      std::span(launch.operands).subspan(2).end() - 1);
}

LogicalResult AppendProductOp::verify() {
  int64_t size = getElementCount(getX());
  return OpChecker(*this)
      .requireSameElementType("b", getB(), getX())
      .requireElementCount("b", getB(), getK() * getN())
      .requireEqual<Type>("the type of x", getX().getType(), getType())
      .require(
          getM() > 0 && size % getM() == 0 && size / getM() >= getK() + getN(),
          "has an x of ", size, " elements; expected m rows of at least k + n");
}

bool AppendProductOp::supportsLayout(unsigned position,
                                     const StridedIndexMap &indexMap,
                                     const RankDependentInt &) {
  return position == getBMutable().getOperandNumber()
             ? getMatrixStrides(indexMap, 1, getK(), getN(), true).has_value()
             : indexMap.isContiguous();
}

OpOperand *AppendProductOp::getInPlaceOperand() { return &getXMutable(); }

bool AppendProductOp::requiresInPlace() { return true; }

double AppendProductOp::getFlops() {
  return 2 * static_cast<double>(getElementCount(getB())) *
         static_cast<double>(getM());
}

std::optional<Stream> AppendProductOp::getRequiredStream() {
  return Stream::Compute;
}

void AppendProductOp::serialize(CallSerializer &, program::Launch &launch) {
  program::ElementType type = getProgramElementType(getX());
  program::MatrixStrides rows{0, getElementCount(getX()) / getM(), 1};
  launch.call = program::Matmul{
      1,
      getM(),
      getN(),
      getK(),
      type,
      type,
      type,
      rows,
      getMatrixStrides(getLaunchIndexMap(*this, 0), 1, getK(), getN(), true)
          .value(),
      rows};
  program::Operand input = launch.operands[1], product = input;
  int64_t inputBytes = getK() * getElementByteWidth(type);
  input.isWritten = product.isRead = false;
  product.offset.constant += inputBytes;
  product.byteCount -= inputBytes;
  launch.operands = {input, launch.operands[0], product};
}

} // namespace meshwright::exec
