#include "dialects/nn/ShardingRule.h"

#include "llvm/ADT/STLExtras.h"

namespace meshwright::nn {

ShardingRule::Dim ShardingRule::addFactor(Factor factor) {
  factors.push_back(factor);
  return {static_cast<unsigned>(factors.size() - 1)};
}

ShardingRule::Map ShardingRule::addParallelFactors(ArrayRef<int64_t> shape) {
  Map map;
  for (int64_t size : shape)
    map.push_back(addParallelFactors(size));
  return map;
}

ShardingRule::Map ShardingRule::getBroadcastMap(const Map &target,
                                                ArrayRef<int64_t> shape) const {
  Map map(ArrayRef<Dim>(target).take_back(shape.size()));
  for (auto [dim, size] : llvm::zip(map, shape))
    if (size == 1 && llvm::product_of(getFactorSizes(dim)) != 1)
      dim.clear();
  return map;
}

void ShardingRule::addLinearOperands(ArrayRef<unsigned> operandIndices) {
  partialPropagationRules.push_back(
      {ReductionKind::Sum, SmallVector<unsigned, 2>(operandIndices)});
}

void ShardingRule::addDataMovementOperands(ArrayRef<unsigned> operandIndices) {
  for (ReductionKind kind :
       {ReductionKind::Sum, ReductionKind::Max, ReductionKind::Min})
    partialPropagationRules.push_back(
        {kind, SmallVector<unsigned, 2>(operandIndices)});
}

Shape ShardingRule::getFactorSizes(const Dim &dim) const {
  Shape sizes;
  for (unsigned factor : dim)
    sizes.push_back(factors[factor].size);
  return sizes;
}

Shape ShardingRule::computeShape(const Map &map) const {
  Shape shape;
  for (const Dim &dim : map)
    shape.push_back(llvm::product_of(getFactorSizes(dim)));
  return shape;
}

ShardingRule::Map appendDims(ShardingRule::Map map,
                             ArrayRef<ShardingRule::Dim> dims) {
  llvm::append_range(map, dims);
  return map;
}

} // namespace meshwright::nn
