#include "dialects/exec/Array.h"

#include "dialects/exec/Builder.h"
#include "dialects/exec/FunctionSignature.h"

using namespace mlir;

namespace meshwright::exec {

Shape broadcastShapes(ArrayRef<int64_t> a, ArrayRef<int64_t> b) {
  if (a.size() < b.size())
    std::swap(a, b);
  Shape shape(a);
  for (auto [size, otherSize] :
       llvm::zip(llvm::reverse(shape), llvm::reverse(b)))
    if (size == 1)
      size = otherSize;
  return shape;
}

//===----------------------------------------------------------------------===//
// Element-wise ops
//===----------------------------------------------------------------------===//

Array upcastToF32(const Array &x) {
  return isNarrowFloat(x.getElementType()) ? convert(x, x.builder->getF32Type())
                                           : x;
}

/// Returns the other operand of a multiplication by the literal 1, or null.
static const ArrayOrScalar *
foldMultiplyByOne(Function function, ArrayRef<ArrayOrScalar> operands) {
  auto isOne = [](const ArrayOrScalar &operand) {
    return !operand.array && operand.literal == 1;
  };
  if (function != Function::Multiply)
    return nullptr;
  if (isOne(operands[0]))
    return &operands[1];
  return isOne(operands[1]) ? operands.data() : nullptr;
}

/// Folds `x + zeros` to `x`, and `x + scatterAdd(zeros, indices, source)` to
/// `scatterAdd(x, indices, source)`. Returns a null array for any other `y`.
static Array foldSparseAdd(const Array &x, const Array &y) {
  if (!x || !y || x.shape != y.shape)
    return {};
  if (isZero(y.value))
    return upcastToF32(x);
  auto scatterOp = y.value.getDefiningOp<ScatterOp>();
  if (!scatterOp || !y.isFloat() || !isZero(scatterOp.getTable()))
    return {};
  return x.builder->createUniqueArray<ScatterOp>(
      x.shape, y.getElementType(), getF32MatmulResult(x).value,
      scatterOp.getRows(), scatterOp.getSource());
}

Array map(Function function, ArrayRef<ArrayOrScalar> operands) {
  if (function == Function::Add)
    for (auto [x, y] : {std::pair(0, 1), std::pair(1, 0)})
      if (Array sum = foldSparseAdd(operands[x].array, operands[y].array))
        return sum;
  if (const ArrayOrScalar *folded = foldMultiplyByOne(function, operands))
    return upcastToF32(folded->array);
  Builder *builder = nullptr;
  Shape shape;
  Type type;
  for (auto [index, operand] : llvm::enumerate(operands)) {
    if (!operand.array)
      continue;
    builder = operand.array.builder;
    shape = broadcastShapes(shape, operand.array.shape);
    if (function != Function::Select || index > 0)
      type = operand.array.getElementType();
  }
  assert(builder && "expected at least one array operand");
  if (!type || isNarrowFloat(type))
    type = builder->getF32Type();
  Type resultType = inferResultType(function, type);
  if (llvm::product_of(shape) == 0)
    return builder->createConstant(shape, resultType, 0);
  SmallVector<Value, 3> values;
  for (const ArrayOrScalar &operand : operands)
    values.push_back(
        operand.array
            ? upcastToF32(broadcast(operand.array, shape)).value
            : builder->createConstant(shape, type, operand.literal).value);
  return builder->getOrCreateArray<MapOp>(shape, resultType, function, values);
}

Array convert(const Array &x, Type type) {
  Builder &builder = *x.builder;
  if (x.getElementType() == type)
    return x;
  if (x.size() == 0 || isZero(x.value))
    return builder.createConstant(x.shape, type, 0);
  auto upcast = x.value.getDefiningOp<MapOp>();
  if (upcast && upcast.getFunction() == Function::Convert &&
      isNarrowFloat(type) && getScalarType(upcast.getOperand(0)) == type &&
      x.getElementType().isF32())
    return {&builder, upcast.getOperand(0), x.shape};
  // Narrow types convert only to and from f32.
  if ((isNarrowFloat(type) || isNarrowFloat(x.getElementType())) &&
      !type.isF32() && !x.getElementType().isF32())
    return convert(convert(x, builder.getF32Type()), type);
  return builder.getOrCreateArray<MapOp>(x.shape, type, Function::Convert,
                                         x.value);
}

//===----------------------------------------------------------------------===//
// Data movement
//===----------------------------------------------------------------------===//

Array reshape(const Array &x, ArrayRef<int64_t> shape) {
  return {x.builder, x.value, Shape(shape)};
}

Array flatten(const Array &x) { return reshape(x, x.size()); }

Array createAlias(const Array &x) {
  if (x.size() == 0)
    return x;
  return x.builder->createUniqueArray<ViewOp>(
      x.shape, x.getElementType(), x.value,
      createBufferAccess(x.builder->getContext(),
                         StridedIndexMap::getDense(x.size())));
}

static bool isAlias(ViewOp view) {
  return !view.getBufferAccess().getShift() &&
         getIndexMap(view.getBufferAccess()) ==
             StridedIndexMap::getDense(getElementCount(view.getSource()));
}

Array view(const Array &x, const StridedIndexMap &indexMap,
           ArrayRef<int64_t> shape, const RankDependentInt &shift) {
  Builder &builder = *x.builder;
  if (llvm::product_of(shape) == 0)
    return builder.createConstant(shape, x.getElementType(), 0);
  if (auto constant = x.value.getDefiningOp<ConstantOp>())
    return builder.getOrCreateArray<ConstantOp>(shape, x.getElementType(),
                                                constant.getValue());
  BufferAccessAttr bufferAccess =
      createBufferAccess(builder.getContext(), indexMap, shift);
  if (bufferAccess.getShift())
    return builder.getOrCreateArray<ViewOp>(shape, x.getElementType(), x.value,
                                            bufferAccess);
  if (getIndexMap(bufferAccess) == StridedIndexMap::getDense(x.size()))
    return reshape(x, shape);

  if (auto sourceView = x.value.getDefiningOp<ViewOp>();
      sourceView && !isAlias(sourceView))
    if (auto composedMap = getIndexMap(sourceView.getBufferAccess())
                               .compose(getIndexMap(bufferAccess))) {
      RankDependentIntAttr sourceShift =
          sourceView.getBufferAccess().getShift();
      return view({&builder, sourceView.getSource(), {}}, *composedMap, shape,
                  sourceShift ? sourceShift.getValue() : RankDependentInt{});
    }
  return builder.getOrCreateArray<ViewOp>(shape, x.getElementType(), x.value,
                                          bufferAccess);
}

Array broadcast(const Array &x, ArrayRef<int64_t> shape) {
  if (ArrayRef(x.shape) == shape)
    return x;
  Shape strides = getRowMajorStrides(x.shape);
  for (auto [stride, size] : llvm::zip(strides, x.shape))
    if (size == 1)
      stride = 0;
  strides.insert(strides.begin(), shape.size() - strides.size(), 0);
  return view(x, StridedIndexMap::getStrided(shape, strides), shape);
}

Array transpose(const Array &x, ArrayRef<int64_t> permutation) {
  Shape denseStrides = getRowMajorStrides(x.shape), shape, strides;
  for (int64_t dim : permutation) {
    shape.push_back(x.shape[dim]);
    strides.push_back(denseStrides[dim]);
  }
  return view(x, StridedIndexMap::getStrided(shape, strides), shape);
}

Array transpose(const Array &x) {
  Shape permutation = llvm::to_vector<4>(llvm::seq(x.getRank()));
  std::swap(permutation[x.getRank() - 1], permutation[x.getRank() - 2]);
  return transpose(x, permutation);
}

/// Returns the index map of the slice of `arrayShape` that has `sliceShape` and
/// starts at index `begin` of dimension `dim`.
static StridedIndexMap getSliceIndexMap(ArrayRef<int64_t> arrayShape,
                                        ArrayRef<int64_t> sliceShape,
                                        int64_t dim, int64_t begin) {
  Shape strides = getRowMajorStrides(arrayShape);
  return StridedIndexMap::getStrided(sliceShape, strides, begin * strides[dim]);
}

static int64_t normalizeArrayDim(int64_t dim, const Array &x) {
  return dim < 0 ? dim + x.getRank() : dim;
}

Array slice(const Array &x, int64_t dim, int64_t begin, int64_t end) {
  dim = normalizeArrayDim(dim, x);
  Shape shape = x.shape;
  shape[dim] = end - begin;
  return view(x, getSliceIndexMap(x.shape, shape, dim, begin), shape);
}

Array concat(ArrayRef<Array> arrays, int64_t dim) {
  const Array &first = arrays.front();
  dim = normalizeArrayDim(dim, first);
  Shape shape = first.shape;
  for (const Array &array : arrays.drop_front())
    shape[dim] += array.shape[dim];
  SmallVector<InsertedSlice> slices;
  int64_t begin = 0;
  for (const Array &array : arrays) {
    slices.push_back({array, getSliceIndexMap(shape, array.shape, dim, begin)});
    begin += array.shape[dim];
  }
  return first.builder->insertSlices(shape, first.getElementType(), slices);
}

Array pad(const Array &x, int64_t dim, int64_t begin, int64_t paddedSize) {
  dim = normalizeArrayDim(dim, x);
  Shape shape = x.shape;
  shape[dim] = paddedSize;
  return x.builder->insertSlices(
      shape, x.getElementType(),
      InsertedSlice{x, getSliceIndexMap(shape, x.shape, dim, begin)});
}

Array copyBetweenSpaces(const Array &x, bool toHost) {
  if (x.size() == 0)
    return x;
  return x.builder->createUniqueArray<CopyOp>(x.shape, x.getElementType(),
                                              x.value, toHost);
}

Array gather(const Array &table, const Array &rowIndices) {
  Shape shape = rowIndices.shape;
  shape.push_back(table.getDimSize(1));
  if (rowIndices.size() == 0 || table.size() == 0)
    return table.builder->createConstant(shape, table.getElementType(), 0);
  return table.builder->getOrCreateArray<GatherOp>(
      shape, table.getElementType(), table.value, rowIndices.value);
}

Array scatter(const Array &table, const Array &rowIndices,
              const Array &source) {
  if (source.size() == 0 || table.size() == 0)
    return table;
  // Not deduplicated, because the result overwrites the memory of `table`.
  return table.builder->createUniqueArray<ScatterOp>(
      table.shape, table.getElementType(), table.value, rowIndices.value,
      upcastToF32(source).value);
}

Array scatterMax(const Array &table, const Array &rowIndices,
                 const Array &source) {
  if (source.size() == 0 || table.size() == 0)
    return table;
  return table.builder->getOrCreateArray<ScatterOp>(
      table.shape, table.getElementType(), table.value, rowIndices.value,
      source.value, /*maximum=*/true);
}

} // namespace meshwright::exec
