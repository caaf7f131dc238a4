#include "passes/lower/Fp8Scales.h"

#include "passes/lower/ProcessGroup.h"

#include <numbers>

using namespace mlir;
using meshwright::program::Fp8Status;

namespace meshwright {

struct Fp8Policy {
  /// The largest finite value of the type.
  double maxValue;
  /// A tensor can exceed its range by at least this factor without saturating.
  double margin;
  /// A tensor that is this many times below its range underflows too much.
  double maxRangeRatio;
};

/// By `Fp8SlotKind`. Gradients are E5M2, and the other tensors E4M3.
static constexpr std::array<Fp8Policy, kFp8SlotKindCount> kPolicies{
    {{448, 4, 0x1p10},
     {57344, 64, 0x1p16},
     {57344, 64, 0x1p16},
     {448, 4, 16},
     {448, 4, 16}}};
/// The range of an activation or a gradient is its largest recent magnitude,
/// decayed by `kRangeDecay` per step. It exceeds the latest magnitude by at
/// most `kMaxRangeExcess`, and changes by at most `kMaxRangeChange` per step,
/// so that one spike does not make later steps underflow.
static constexpr double kRangeDecay = 0.98, kMaxRangeExcess = 64,
                        kMaxRangeChange = 16;
/// The golden ratio, with which any run of steps covers all phases evenly.
static constexpr double kPhaseIncrement = std::numbers::phi - 1;

static double toCode(Fp8Status status) { return std::to_underlying(status); }

Fp8Scales::Fp8Scales(RankClass &ranks, const Settings &settings,
                     const dist::Mesh &world, ArrayRef<int64_t> slotCounts)
    : ranks(ranks), builder(ranks.builder), world(world),
      slotCounts(slotCounts), slotCount(llvm::sum_of(slotCounts)),
      accumulates(settings.accumulate) {
  if (slotCount == 0)
    return;
  Type f32 = builder.getF32Type();
  ranges = builder.createBuffer(slotCount, f32);
  phase = builder.createBuffer(1, f32);
  scales =
      builder.createBuffer(slotCount * exec::Fp8Slot::kScalesRowLength, f32);
  weightMaxima = builder.createBuffer(slotCount, f32);
  activationMaxima = accumulates ? builder.createBuffer(slotCount, f32)
                                 : builder.createLocalBuffer(slotCount, f32);
  activationMaxima.getDefiningOp<exec::BufferOp>().setAccumulator(accumulates);
  ranks.bindTensor(ranges,
                   ranks.getTensorAttr(program::kFp8RangesName,
                                       exec::Role::Counter, slotCount),
                   dist::Layout::getReplicated(world, slotCount));
  ranks.bindTensor(
      phase,
      ranks.getTensorAttr(program::kFp8PhaseName, exec::Role::Counter, 1),
      dist::Layout::getReplicated(world, 1));
}

int64_t Fp8Scales::getFirstSlot(Fp8SlotKind kind) const {
  return llvm::sum_of(slotCounts.take_front(std::to_underlying(kind)));
}

exec::Fp8Slot Fp8Scales::getSlot(int64_t index) const {
  bool isWeight = index >= getFirstSlot(Fp8SlotKind::TrainedWeight),
       isGradient = !isWeight && index >= getFirstSlot(Fp8SlotKind::Gradient);
  return {isGradient ? Type(builder.getType<Float8E5M2Type>())
                     : builder.getType<Float8E4M3FNType>(),
          scales, isWeight ? weightMaxima : activationMaxima, index,
          isGradient && index >= getFirstSlot(Fp8SlotKind::OutputGradient)};
}

Array Fp8Scales::isOfKind(Fp8SlotKind kind) {
  Array offsets =
      builder.createIota(slotCount) - static_cast<double>(getFirstSlot(kind));
  return (offsets >= 0) &
         (offsets < static_cast<double>(slotCounts[std::to_underlying(kind)]));
}

Array Fp8Scales::tabulateBySlot(double Fp8Policy::*field) {
  Array values = builder.createConstant(slotCount, builder.getF32Type(), 0);
  for (auto [kind, policy] : llvm::enumerate(kPolicies))
    values =
        select(isOfKind(static_cast<Fp8SlotKind>(kind)), policy.*field, values);
  return values;
}

void Fp8Scales::fillWithZeros(Value buffer) {
  builder.writeBuffer(builder.createConstant(exec::getElementCount(buffer),
                                             builder.getF32Type(), 0),
                      buffer);
}

/// A power of two changes no mantissa: rounding is the same with every such
/// scale that neither saturates nor underflows. The scale of a trained weight
/// is also dithered, or the weight would learn to offset its rounding error.
Array Fp8Scales::computeScales() {
  Array current = builder.readBuffer(ranges);
  constexpr double kMaxScale = 0x1p60;
  Array limits =
      tabulateBySlot(&Fp8Policy::maxValue) / tabulateBySlot(&Fp8Policy::margin);
  Array exact = limits / select(current > 0, current, 1);
  return map(exec::Function::FloorPowerOfTwo,
             {maximum(minimum(exact, kMaxScale), 1 / kMaxScale)}) *
         select(isOfKind(Fp8SlotKind::TrainedWeight),
                1 - builder.readScalar(phase) / 2, 1);
}

void Fp8Scales::writeScales() {
  Array column = reshape(computeScales(), {slotCount, 1});
  builder.writeBuffer(
      select(equal(builder.createIota(exec::Fp8Slot::kScalesRowLength), 0),
             1 / column, column),
      scales);
}

void Fp8Scales::emitInitialization() {
  fillWithZeros(ranges);
  fillWithZeros(phase);
}

void Fp8Scales::refreshScales() {
  writeScales();
  fillWithZeros(weightMaxima);
}

void Fp8Scales::beginStep() {
  if (!accumulates)
    fillWithZeros(activationMaxima);
}

Array Fp8Scales::reduceMaxima(bool bindsTensor) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Array local = maximum(builder.readBuffer(activationMaxima),
                        builder.readBuffer(weightMaxima));
  // NCCL's maximum does not propagate NaN.
  Array global = getWorldGroup(ranks, world)
                     .allReduce(select(local < kInfinity, local, kInfinity),
                                ReductionKind::Max);
  Array current = builder.readBuffer(ranges);
  Array saturates =
      global * computeScales() > tabulateBySlot(&Fp8Policy::maxValue);
  Array underflows =
      (global > 0) &
      (equal(current, 0) |
       (current > global * tabulateBySlot(&Fp8Policy::maxRangeRatio)));
  Array statuses =
      select(global < kInfinity,
             select(saturates | underflows, toCode(Fp8Status::OutOfRange),
                    toCode(Fp8Status::InRange)),
             toCode(Fp8Status::NonFinite));
  Array result =
      exec::concat({global, reduce(statuses, 0, ReductionKind::Max)}, 0);
  if (bindsTensor)
    ranks.bindTensor(result.value,
                     ranks.getTensorAttr(program::kFp8MaximaName,
                                         exec::Role::Statistic, result.shape),
                     dist::Layout::getReplicated(world, result.shape));
  maxima = slice(result, 0, 0, slotCount);
  return slice(result, 0, slotCount, slotCount + 1);
}

void Fp8Scales::updateWeightScales(const Array &status) {
  Array current = builder.readBuffer(phase), next = current + kPhaseIncrement;
  builder.writeBuffer(select(equal(status, toCode(Fp8Status::InRange)),
                             select(next < 1, next, next - 1), current),
                      phase);
  Array isUpdated = isOfKind(Fp8SlotKind::TrainedWeight) & (maxima > 0) &
                    (maxima <= std::numeric_limits<float>::max());
  builder.writeBuffer(select(isUpdated, maxima, builder.readBuffer(ranges)),
                      ranges);
  refreshScales();
}

void Fp8Scales::updateActivationScales(const Array &succeeded) {
  Array current = builder.readBuffer(ranges);
  Array target =
      minimum(maximum(maxima, current * kRangeDecay), maxima * kMaxRangeExcess);
  Array limited = minimum(maximum(target, current / kMaxRangeChange),
                          current * kMaxRangeChange);
  Array isUpdated =
      (builder.createIota(slotCount) <
       static_cast<double>(getFirstSlot(Fp8SlotKind::TrainedWeight))) &
      succeeded & (maxima > 0);
  builder.writeBuffer(
      select(isUpdated, select(current > 0, limited, maxima), current), ranges);
  writeScales();
}

} // namespace meshwright
