#include "runtime/session/PackedFeeder.h"

#include "runtime/session/StateLayout.h"
#include "runtime/session/TensorViews.h"

#include <ranges>

using namespace meshwright::program;

namespace meshwright::runtime {

bool PackedFeeder::paysOff(const Program &padded,
                           const PackedCompiler &compiler,
                           const Dataset &dataset) {
  return std::ranges::none_of(padded.tensors, &Tensor::isConstant) &&
         PackedFeeder(padded, compiler, /*reloads=*/false)
             .readBatch(dataset, 0);
}

std::optional<PackingSize> PackedFeeder::readBatch(const Dataset &dataset,
                                                   int64_t step) {
  for (auto [index, tensor] : std::views::enumerate(padded.tensors)) {
    if (tensor.role != Role::Input)
      continue;
    std::vector<std::byte> &bytes = buffers[tensor.name];
    bytes.resize(getSizeInBytes(tensor));
    int64_t count = getElementCount(tensor.shape);
    dataset.readRegion(static_cast<int32_t>(index),
                       ShardRegion::createFlat(count, 0, count), step,
                       bytes.data());
    batch[tensor.name] = {tensor.type, tensor.shape, bytes.data()};
  }
  return selector.selectSize(batch);
}

const Program &PackedFeeder::selectProgram(const Dataset &dataset,
                                           int64_t step) {
  std::optional<PackingSize> size = readBatch(dataset, step);
  if (!programs.contains(size)) {
    Program program = size ? compiler.compileProgram(*size) : padded;
    uint64_t layoutChecksum = computeStateLayoutChecksum(program);
    programs[size] =
        std::make_shared<CachedProgram>(0, std::move(program), layoutChecksum);
  }
  selected = programs.at(size);
  // The session starts with the first selection.
  if (!loaded) {
    loadedPrograms.markUsed(loaded = selected);
    selector.commitSelection();
  }
  return selected->program;
}

bool PackedFeeder::feedStep(RankSession &session, int64_t step,
                            bool maySwitch) {
  session.beginOperation("reading a batch", 0,
                         [&] { selectProgram(session.getDataset(), step); });
  if (selected != loaded) {
    if (!maySwitch)
      return false;
    bool keepsState = !reloads && selected->stateLayoutChecksum ==
                                      loaded->stateLayoutChecksum;
    session.switchProgram(selected->program, keepsState);
    if (ProgramHandle evicted = loadedPrograms.markUsed(loaded = selected))
      session.getExecutor().unloadProgram(evicted->program);
  }
  CheckedBatch inputs(selected->program, batch, /*needsChecksum=*/false);
  session.feedBatch("packing a batch", 0,
                    [&] { inputs.uploadTo(session.getExecutor()); });
  selector.commitSelection();
  return true;
}

std::vector<const Program *> PackedFeeder::listPrograms() const {
  std::vector<const Program *> result;
  for (const ProgramHandle &handle : programs | std::views::values)
    result.push_back(&handle->program);
  return result;
}

} // namespace meshwright::runtime
