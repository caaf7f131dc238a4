#include "runtime/session/TensorViews.h"

#include "runtime/io/StoredType.h"
#include "runtime/ranks/Agreement.h"
#include "support/Checksum.h"
#include "support/Format.h"

#include <tuple>

using namespace meshwright::program;

namespace meshwright::runtime {

void checkTypeAndShape(const Tensor &tensor, const TensorView &view) {
  if (view.type != tensor.type || view.shape != tensor.shape)
    throwInputError(kNoLocation, "\"{}\" is {}{}, but the model needs {}{}",
                    tensor.name, getTypeName(view.type), view.shape,
                    getTypeName(tensor.type), tensor.shape);
}

Bytes getBytes(const TensorView &view) {
  return {static_cast<const std::byte *>(view.data),
          static_cast<size_t>(getElementCount(view.shape) *
                              getElementByteWidth(view.type))};
}

namespace {

/// Returns whether `view` is a value for `weight`, and exactly one is f32.
bool needsConversion(const Tensor &weight, const TensorView &view) {
  return view.shape == weight.shape && isFloatType(weight.type) &&
         isFloatType(view.type) &&
         (weight.type == ElementType::F32) != (view.type == ElementType::F32);
}

/// Returns the elements of `view` as `type`, which `buffer` stores.
Bytes convertView(const TensorView &view, ElementType type,
                  std::vector<std::byte> &buffer) {
  int64_t count = getElementCount(view.shape);
  buffer.resize(count * getElementByteWidth(type));
  std::ignore = StoredType(view.type).convertTo(getBytes(view).data(), type,
                                                buffer.data(), count);
  return buffer;
}

std::map<int32_t, Bytes> matchInputs(const Program &program,
                                     const TensorViews &batch) {
  std::map<int32_t, Bytes> inputs;
  for (int32_t i = 0; i < std::ssize(program.tensors); ++i) {
    const Tensor &tensor = program.tensors[i];
    if (tensor.role != Role::Input)
      continue;
    auto view = batch.find(tensor.name);
    if (view == batch.end())
      throwInputError(kNoLocation, "the batch has no \"{}\"; expected {}{}",
                      tensor.name, getTypeName(tensor.type), tensor.shape);
    checkTypeAndShape(tensor, view->second);
    inputs[i] = getBytes(view->second);
    if (auto invalid = findInvalidIndex(tensor, inputs[i].data(),
                                        getElementCount(tensor.shape)))
      throwInputError(kNoLocation, "\"{}\" holds the index {}, outside [0, {})",
                      program.packing && tensor.name == kPackedLabelsName
                          ? program.packing->labelInput
                          : tensor.name,
                      invalid->value, *tensor.indexLimit);
  }
  if (batch.size() > inputs.size())
    for (const auto &[name, view] : batch)
      if (!findTensor(program, Role::Input, name) &&
          !std::ranges::contains(program.unusedInputs, name) &&
          !(program.packing && name.starts_with(kPackedInputPrefix)))
        throwInputError(
            kNoLocation,
            "the batch has \"{}\", which is not an input of the model", name);
  return inputs;
}

/// Collective. Returns rank 0's `bytes`. If the ranks differ, the result is
/// stored in `buffer`.
Bytes broadcastIfDifferent(Transport &transport, Bytes bytes,
                           std::vector<std::byte> &buffer) {
  constexpr std::string_view kOperation = "broadcasting a weight";
  if (transport.isInProcess() ||
      !findMismatchedRank(
          transport.allGather(computeChecksum(bytes), kOperation),
          std::identity()))
    return bytes;
  buffer.assign_range(bytes);
  transport.broadcast(buffer, kOperation);
  return buffer;
}

} // namespace

CheckedBatch::CheckedBatch(const Program &program, const TensorViews &batch,
                           bool needsChecksum) {
  try {
    inputs = matchInputs(
        program, program.packing
                     ? packer.emplace(*program.packing, batch).packBatch()
                     : batch);
  } catch (const InputError &error) {
    inputs = std::unexpected(error.what());
    return;
  }
  if (needsChecksum)
    for (auto [index, bytes] : *inputs)
      batchChecksum = splitMix64(batchChecksum) ^ computeChecksum(bytes);
}

void CheckedBatch::throwIfInvalid() const {
  if (!inputs)
    throw InputError(inputs.error());
}

void CheckedBatch::uploadTo(Executor &executor) const {
  throwIfInvalid();
  executor.feed([&](const Shard &shard, std::byte *buffer) {
    extractRegion(
        shard.region,
        getElementByteWidth(executor.getProgram().tensors[shard.tensor].type),
        inputs->at(shard.tensor).data(), buffer);
  });
}

void writeWeights(RankSession &session, const TensorViews &weights,
                  bool addsUnusedWeights) {
  Executor &executor = session.getExecutor();
  const Program &program = executor.getProgram();
  HostState &state = executor.getHostState();
  auto resolveAlias = [&](const std::string &name) -> const std::string & {
    auto alias = state.aliases.find(name);
    return alias == state.aliases.end() ? name : alias->second;
  };
  std::string signature;
  for (const auto &[name, view] : weights)
    signature +=
        std::format("{}{}{}", name, getTypeName(view.type), view.shape);
  // The signature makes ranks fail together unless they write the same tensors.
  session.beginOperation(
      std::format("writing the weights {:x}", computeChecksum(signature)), 0,
      [&] {
        for (const auto &[name, view] : weights) {
          const std::string &weight = resolveAlias(name);
          auto index = findTensor(program, Role::Weight, weight);
          if (index && !needsConversion(program.tensors[*index], view))
            checkTypeAndShape(program.tensors[*index], view);
          if (!index && !addsUnusedWeights &&
              !state.unusedWeights.contains(weight))
            throwInputError(kNoLocation, "there is no weight \"{}\"", name);
          if (auto tied = weights.find(weight);
              weight != name && tied != weights.end() &&
              !std::ranges::equal(getBytes(view), getBytes(tied->second)))
            throwInputError(kNoLocation,
                            "\"{}\" and \"{}\" differ, but the model ties "
                            "them; pass equal values, or only one of them",
                            weight, name);
        }
      });

  std::vector<std::byte> buffer, convertedBuffer;
  bool needsRefresh = false;
  for (const auto &[name, view] : weights) {
    const std::string &weight = resolveAlias(name);
    if (auto index = findTensor(program, Role::Weight, weight)) {
      Bytes bytes =
          needsConversion(program.tensors[*index], view)
              ? convertView(view, program.tensors[*index].type, convertedBuffer)
              : getBytes(view);
      executor.writeTensor(
          *index, broadcastIfDifferent(executor.getTransport(), bytes, buffer));
      needsRefresh |= !program.tensors[*index].isConstant;
      state.missingWeights.erase(weight);
      continue;
    }
    UnusedWeight &unused =
        state.unusedWeights[weight] = {view.type, view.shape};
    if (executor.getTransport().getRank() == 0)
      unused.bytes.assign_range(getBytes(view));
  }
  if (!needsRefresh)
    return;
  executor.run(Section::RefreshWeights);
  session.requestCalibration();
}

void writeOptimizerState(RankSession &session, const TensorViews &state,
                         int64_t updateCount) {
  Executor &executor = session.getExecutor();
  const Program &program = executor.getProgram();
  std::map<int32_t, Bytes> values;
  session.beginOperation(
      "writing the optimizer state", static_cast<uint64_t>(updateCount), [&] {
        if (updateCount < 0)
          throwInputError(kNoLocation,
                          "the update count is {}; expected at least 0",
                          updateCount);
        for (const auto &[name, view] : state) {
          std::optional<int32_t> index =
              findTensor(program, Role::OptimizerState, name);
          if (!index)
            throwInputError(kNoLocation, "there is no optimizer state \"{}\"",
                            name);
          checkTypeAndShape(program.tensors[*index], view);
          values[*index] = getBytes(view);
        }
        for (const Tensor &tensor : program.tensors)
          if (tensor.role == Role::OptimizerState &&
              !state.contains(tensor.name))
            throwInputError(kNoLocation,
                            "the optimizer state \"{}\" is missing",
                            tensor.name);
      });
  std::vector<std::byte> buffer;
  for (auto [index, bytes] : values)
    executor.writeTensor(
        index, broadcastIfDifferent(executor.getTransport(), bytes, buffer));
  if (auto counter = findTensor(program, Role::Counter, kUpdateCounterName))
    executor.writeTensor(*counter, asBytes(updateCount));
}

} // namespace meshwright::runtime
