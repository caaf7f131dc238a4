#include "dialects/exec/Builder.h"

#include "llvm/ADT/APSInt.h"

using namespace mlir;

namespace meshwright::exec {

unsigned OpEquivalenceInfo::getHashValue(const Operation *key) {
  auto *op = const_cast<Operation *>(key);
  size_t hash = llvm::hash_combine(op->getName(), op->hashProperties(),
                                   op->getResult(0).getType());
  for (Value operand : op->getOperands())
    hash = hash * 31 + llvm::DenseMapInfo<Value>::getHashValue(operand);
  return static_cast<unsigned>(hash);
}

bool OpEquivalenceInfo::isEqual(const Operation *left, const Operation *right) {
  auto isSentinel = [](const Operation *op) {
    return op == getEmptyKey() || op == getTombstoneKey();
  };
  if (left == right || isSentinel(left) || isSentinel(right))
    return left == right;
  auto *a = const_cast<Operation *>(left), *b = const_cast<Operation *>(right);
  return a->getName() == b->getName() &&
         llvm::equal(a->getOperands(), b->getOperands()) &&
         llvm::equal(a->getResultTypes(), b->getResultTypes()) &&
         a->getName().compareOpProperties(a->getPropertiesStorage(),
                                          b->getPropertiesStorage());
}

Operation *Builder::deduplicateOp(Operation *op) {
  auto [entry, isNew] = opCache.insert(op);
  if (isNew)
    cachedOpsInOrder.push_back(op);
  else
    op->erase();
  return *entry;
}

void Builder::runInCacheScope(llvm::function_ref<void()> body) {
  size_t previousOpCount = cachedOpsInOrder.size();
  body();
  while (cachedOpsInOrder.size() > previousOpCount)
    opCache.erase(cachedOpsInOrder.pop_back_val());
}

void Builder::clearCache() {
  opCache.clear();
  cachedOpsInOrder.clear();
}

Array Builder::createConstant(ArrayRef<int64_t> shape, Type type,
                              double value) {
  if (type.isFloat())
    return getOrCreateArray<ConstantOp>(shape, type, getF64FloatAttr(value));
  unsigned bitWidth = type.getIntOrFloatBitWidth();
  llvm::APSInt integer(bitWidth, /*isUnsigned=*/bitWidth == 1);
  bool isExact = false;
  APFloat(value).convertToInteger(integer, APFloat::rmTowardZero, &isExact);
  return getOrCreateArray<ConstantOp>(shape, type,
                                      getI64IntegerAttr(integer.getExtValue()));
}

Array Builder::createIndices(ArrayRef<int64_t> shape, Type type,
                             const StridedIndexMap &indexMap,
                             const RankDependentInt &shift) {
  if (llvm::product_of(shape) == 0)
    return createConstant(shape, type, 0);
  return getOrCreateArray<IndexOp>(
      shape, type, createBufferAccess(getContext(), indexMap, shift));
}

/// Returns the concatenation of `first` and `second` if they are adjacent and
/// contiguous both in their common source and in the destination.
static std::optional<InsertedSlice> mergeSlices(const InsertedSlice &first,
                                                const InsertedSlice &second) {
  auto firstView = first.array.value.getDefiningOp<ViewOp>();
  auto secondView = second.array.value.getDefiningOp<ViewOp>();
  auto areAdjacent = [](const StridedIndexMap &x, const StridedIndexMap &y) {
    return x.isContiguous() && y.isContiguous() &&
           x.offset + x.size() == y.offset;
  };
  if (!firstView || !secondView ||
      firstView.getSource() != secondView.getSource() ||
      firstView.getBufferAccess().getShift() ||
      secondView.getBufferAccess().getShift() || first.shift != second.shift ||
      !areAdjacent(getIndexMap(firstView.getBufferAccess()),
                   getIndexMap(secondView.getBufferAccess())) ||
      !areAdjacent(first.indexMap, second.indexMap))
    return std::nullopt;
  int64_t size = first.array.size() + second.array.size();
  return InsertedSlice{
      view({first.array.builder, firstView.getSource(), {}},
           StridedIndexMap::getDense(
               size, getIndexMap(firstView.getBufferAccess()).offset),
           size),
      StridedIndexMap::getDense(size, first.indexMap.offset), first.shift};
}

static SmallVector<InsertedSlice>
mergeAdjacentSlices(ArrayRef<InsertedSlice> slices) {
  SmallVector<InsertedSlice> mergedSlices;
  for (const InsertedSlice &insertedSlice : slices) {
    if (insertedSlice.array.size() == 0)
      continue;
    if (auto merged = mergedSlices.empty()
                          ? std::nullopt
                          : mergeSlices(mergedSlices.back(), insertedSlice))
      mergedSlices.back() = *merged;
    else
      mergedSlices.push_back(insertedSlice);
  }
  return mergedSlices;
}

Array Builder::insertSlices(ArrayRef<int64_t> shape, Type type,
                            ArrayRef<InsertedSlice> slices, bool zeroesGaps) {
  SmallVector<Value> values;
  SmallVector<Attribute> bufferAccesses;
  int64_t size = llvm::product_of(shape), insertedElementCount = 0;
  for (const InsertedSlice &insertedSlice : mergeAdjacentSlices(slices)) {
    Array array = convert(insertedSlice.array, type);
    if (array.size() == size && insertedSlice.indexMap.isContiguous())
      return reshape(array, shape);
    values.push_back(array.value);
    bufferAccesses.push_back(createBufferAccess(
        getContext(), insertedSlice.indexMap, insertedSlice.shift));
    insertedElementCount += array.size();
  }
  if (insertedElementCount == 0)
    return createConstant(shape, type, 0);
  return getOrCreateArray<InsertSlicesOp>(
      shape, type, values, getArrayAttr(bufferAccesses),
      zeroesGaps && insertedElementCount < size);
}

Value Builder::createBuffer(int64_t size, Type type, bool isOnHost) {
  InsertionGuard guard(*this);
  setInsertionPointToStart(getInsertionBlock());
  return BufferOp::create(*this, MemRefType::get(size, type),
                          /*persistent=*/true, isOnHost, nullptr, nullptr);
}

Value Builder::createLocalBuffer(int64_t size, Type type) {
  Value buffer = createBuffer(size, type);
  buffer.getDefiningOp<BufferOp>().setLocal(true);
  return buffer;
}

Array Builder::readBuffer(Value buffer) {
  if (getElementCount(buffer) == 0)
    return createConstant(0, getScalarType(buffer), 0);
  return createUniqueArray<ReadOp>(getElementCount(buffer),
                                   getScalarType(buffer), buffer);
}

void Builder::writeBuffer(const Array &source, Value buffer,
                          const RankDependentInt &offset) {
  if (source.size() > 0)
    WriteOp::create(*this, convert(source, getScalarType(buffer)).value, buffer,
                    createBufferAccess(getContext(),
                                       StridedIndexMap::getDense(source.size()),
                                       offset));
}

} // namespace meshwright::exec
