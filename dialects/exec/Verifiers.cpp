// Verifiers of the primitives, the buffer ops and the kernel ops: element
// counts, element types, and the bounds of every access.

#include "dialects/exec/Exec.h"
#include "dialects/exec/FunctionSignature.h"
#include "dialects/exec/OpChecker.h"

using namespace mlir;

namespace meshwright::exec {
namespace {

/// Returns -1 for a scalar `value`, which equals the element count of no array.
int64_t getElementCountOrScalar(Value value) {
  return isa<ShapedType>(value.getType()) ? getElementCount(value) : -1;
}

LogicalResult verifyPointer(Operation *op, uint32_t pointerIndex) {
  uint64_t pointerCount = op->getParentOfType<KernelOp>().getOperandCount();
  return OpChecker(op).require(pointerIndex < pointerCount, "uses pointer ",
                               pointerIndex, ", but its kernel has ",
                               pointerCount, " pointer operands");
}

} // namespace

//===----------------------------------------------------------------------===//
// Primitives on flat tensors
//===----------------------------------------------------------------------===//

LogicalResult ConstantOp::verify() {
  return OpChecker(*this).require(
      isa<FloatAttr>(getValue()) == getScalarType(getResult()).isFloat(),
      "has the value ", getValue(), " for elements of ",
      getScalarType(getResult()),
      "; expected an f64 value for floats and an i64 value for integers");
}

LogicalResult MapOp::verify() {
  Function function = getFunction();
  FunctionSignature signature = getSignature(function);
  OpChecker check(*this);
  if (failed(check.requireEqual("the operand count", getInputs().size(),
                                signature.operandCount)))
    return failure();
  for (auto [index, input] : llvm::enumerate(getInputs()))
    check.requireEqual("the element count of operand " + Twine(index),
                       getElementCountOrScalar(input),
                       getElementCountOrScalar(getResult()));
  if (function == Function::Convert)
    return check;

  mlir::Builder builder(getContext());
  bool isRandom =
      signature.resultKind == FunctionSignature::ResultKind::RandomBits;
  Type type = getScalarType(getInputs().back());
  for (auto [index, input] : llvm::enumerate(getInputs()))
    if (!isRandom)
      check.requireEqual<Type>(
          "the element type of operand " + Twine(index), getScalarType(input),
          function == Function::Select && index == 0 ? builder.getI1Type()
                                                     : type);
  return check
      .require(!isNarrowFloat(type), "computes in ", type, "; expected f32")
      .requireEqual<Type>("the element type of the result",
                          getScalarType(getResult()),
                          inferResultType(function, type));
}

LogicalResult RecordMaxOp::verify() {
  return OpChecker(*this)
      .require(getScalarType(getSource()).isF32(), "has a source of ",
               getScalarType(getSource()), "; expected f32")
      .requireSameElementType("the maxima", getMaxima(), getSource())
      .require(getIndex() >= 0 && getIndex() < getElementCount(getMaxima()),
               "has the index ", getIndex(), "; expected less than ",
               getElementCount(getMaxima()));
}

LogicalResult IndexOp::verify() {
  return OpChecker(*this).requireEqual("the element count",
                                       getElementCount(getResult()),
                                       getIndexMap(getBufferAccess()).size());
}

LogicalResult ViewOp::verify() {
  return OpChecker(*this).requireView("the result", getResult(),
                                      getBufferAccess(), getSource());
}

LogicalResult ReduceRowsOp::verify() {
  return OpChecker(*this)
      .requireSameElementType("the result", getResult(), getSource())
      .requireMultiple("the source's element count",
                       getElementCount(getSource()),
                       getElementCount(getResult()));
}

LogicalResult ReduceColumnsOp::verify() {
  auto columnCount = static_cast<int64_t>(getColumns());
  return OpChecker(*this)
      .requireSameElementType("the result", getResult(), getSource())
      .requireMultiple("the source's element count",
                       getElementCount(getSource()), columnCount)
      .requireMultiple("the result's element count",
                       getElementCount(getResult()), columnCount);
}

/// Checks that `values` has one row of `table` per element of `rowIndices`.
static LogicalResult verifyRowIndices(Operation *op, Value table,
                                      Value rowIndices, Value values) {
  OpChecker check(op);
  check
      .require(getScalarType(rowIndices).isInteger(64), "has row indices of ",
               getScalarType(rowIndices), "; expected i64")
      .requireMultiple("the element count of the indexed rows",
                       getElementCount(values), getElementCount(rowIndices));
  if (failed(check))
    return failure();
  return check.requireMultiple(
      "the table's element count", getElementCount(table),
      getElementCount(values) / getElementCount(rowIndices));
}

LogicalResult GatherOp::verify() {
  if (failed(OpChecker(*this).requireSameElementType("the result", getResult(),
                                                     getTable())))
    return failure();
  return verifyRowIndices(*this, getTable(), getRows(), getResult());
}

LogicalResult ScatterOp::verify() {
  if (failed(
          OpChecker(*this)
              .requireEqual<Type>("the result type", getType(),
                                  getTable().getType())
              .require(!getMaximum() || getScalarType(getTable()).isInteger(),
                       "has `maximum`; expected a table of integers")))
    return failure();
  return verifyRowIndices(*this, getTable(), getRows(), getSource());
}

LogicalResult InsertSlicesOp::verify() {
  OpChecker check(*this);
  check.requireEqual("the access count", getBufferAccesses().size(),
                     getSlices().size());
  int64_t insertedElementCount = 0;
  for (auto [insertedSlice, bufferAccess] : llvm::zip(
           getSlices(), getBufferAccesses().getAsRange<BufferAccessAttr>())) {
    check.requireView("an inserted slice", insertedSlice, bufferAccess,
                      getResult());
    insertedElementCount += getElementCount(insertedSlice);
  }
  return check.require(insertedElementCount <= getElementCount(getResult()),
                       "has slices with ", insertedElementCount, " of ",
                       getElementCount(getResult()),
                       " elements; expected at most all");
}

//===----------------------------------------------------------------------===//
// Buffers
//===----------------------------------------------------------------------===//

LogicalResult BufferOp::verify() {
  return OpChecker(*this).require(
      !getFrame() || (getOffset() && !getPersistent()),
      "has a frame, so it needs an offset and cannot "
      "be persistent");
}

LogicalResult ReadOp::verify() {
  return OpChecker(*this)
      .requireSameElementType("the result", getResult(), getBuffer())
      .requireEqual("the element count", getElementCount(getResult()),
                    getElementCount(getBuffer()));
}

LogicalResult WriteOp::verify() {
  return OpChecker(*this).requireView("the source", getSource(),
                                      getBufferAccess(), getBuffer());
}

LogicalResult BindTensorOp::verify() {
  ShardAttr shard = getShard();
  ArrayRef<int64_t> sizes = shard.getSizes();
  return OpChecker(*this)
      .requireEqual<size_t>("the extent count", shard.getExtents().size(),
                            sizes.size())
      .requireEqual("the offset count", shard.getOffsets().size(), sizes.size())
      .requireEqual<int64_t>(
          "the product of the factors", llvm::product_of(sizes),
          llvm::product_of(getTensor().getShape().asArrayRef()));
}

LogicalResult MetricsBufferOp::verify() {
  return OpChecker(*this).requireEqual<int64_t>(
      "the size in bytes", getSizeInBytes(getBuffer()),
      program::kMetricsRingSize * sizeof(program::Report));
}

//===----------------------------------------------------------------------===//
// Kernels
//===----------------------------------------------------------------------===//

LogicalResult KernelOp::verify() {
  return OpChecker(*this)
      .require(getRows() > 0 && getColumns() > 0, "has a grid of ", getRows(),
               " by ", getColumns(), "; expected at least 1 by 1")
      .require(getAlignments().size() >= getOperandCount(), "has ",
               getAlignments().size(), " alignments for ", getOperandCount(),
               " operands; expected at least one per operand");
}

LogicalResult LoadOp::verify() { return verifyPointer(*this, getPointer()); }
LogicalResult StoreOp::verify() { return verifyPointer(*this, getPointer()); }
LogicalResult AtomicMaxOp::verify() {
  return verifyPointer(*this, getPointer());
}
LogicalResult ScatterAddOp::verify() {
  return verifyPointer(*this, getPointer());
}

LogicalResult StoreColumnReductionOp::verify() {
  return verifyPointer(*this, getPointer());
}

LogicalResult GlobalIndexOp::verify() {
  auto kernel = (*this)->getParentOfType<KernelOp>();
  size_t scalarCount = kernel.getAlignments().size() - kernel.getOperandCount();
  return OpChecker(*this).require(getScalar() < scalarCount, "uses scalar ",
                                  getScalar(), ", but its kernel has ",
                                  scalarCount, " scalar arguments");
}

LogicalResult RowReduceOp::verify() {
  return OpChecker(*this).requireSameElementType("the result", getResult(),
                                                 getSource());
}

} // namespace meshwright::exec
