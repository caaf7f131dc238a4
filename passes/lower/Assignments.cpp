#include "passes/lower/Assignments.h"

#include "passes/import/StepResults.h"

using namespace mlir;

namespace meshwright {

Assignments::Assignments(func::FuncOp source, exec::Builder &builder,
                         int64_t microBatchCount)
    : builder(builder), sumsMicroBatches(microBatchCount > 1) {
  llvm::DenseSet<StringAttr> names;
  for (unsigned index : llvm::seq(source.getNumResults()))
    names.insert(getAssignedName(source, index));
  for (auto parameter : source.getOps<nn::ParameterOp>())
    if (names.contains(parameter.getLabelAttr()))
      assignments[parameter.getLabelAttr()] = {
          parameter,
          builder.createLocalBuffer(parameter.getType().getNumElements(),
                                    dist::getScalarType(parameter))};
}

void Assignments::beginStep() {
  if (!sumsMicroBatches)
    return;
  for (auto &[parameter, buffer] : llvm::make_second_range(assignments))
    builder.writeBuffer(builder.createConstant(exec::getElementCount(buffer),
                                               exec::getScalarType(buffer), 0),
                        buffer);
}

void Assignments::addValue(StringAttr name, const exec::Array &value) {
  Value buffer = assignments[name].buffer;
  builder.writeBuffer(convert(sumsMicroBatches
                                  ? builder.readBuffer(buffer) + flatten(value)
                                  : value,
                              exec::getScalarType(buffer)),
                      buffer);
}

void Assignments::commit(const BucketMap &buckets,
                         const exec::Array &condition) {
  for (auto &[parameter, buffer] : llvm::make_second_range(assignments)) {
    BucketLowering *bucket = buckets.at(parameter);
    exec::AssignWeightOp::create(
        builder, builder.readBuffer(buffer).value, bucket->getOp(),
        static_cast<int64_t>(bucket->getMemberIndex(parameter)),
        condition.value);
  }
}

} // namespace meshwright
