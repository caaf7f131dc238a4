#include "runtime/Checkpoint.h"

#include "runtime/session/CheckpointWriter.h"
#include "runtime/session/InitialState.h"

#include <map>

using namespace meshwright::program;

namespace meshwright::runtime {

void saveCheckpoint(Executor &executor, const Path &directory, bool overwrite) {
  CheckpointWriter(executor.getTransport(), directory, overwrite)
      .saveState(executor);
}

void initializeState(Executor &executor, const Path &load) {
  InitialStateLoader loader(executor.getProgram(), {.path = load});
  loader.initializeExecutor(executor,
                            loader.prepareHostState(executor.getTransport()));
}

void mergeCheckpoint(const Path &checkpoint, const Path &output) {
  SavedTensors saved(checkpoint);
  rejectOverwritingInput(output, saved.listFiles());
  std::map<std::string, const IndexedTensor *> weights;
  for (const auto &[key, tensor] : saved.getTensors())
    if (tensor.role == Role::Weight)
      weights[tensor.name] = &tensor;
  for (const auto &[alias, weight] : saved.getMetadata().aliases)
    if (const IndexedTensor *tensor = saved.findTensor(Role::Weight, alias))
      weights[alias] = tensor;
  std::vector<SafetensorsWriter::Entry> entries;
  for (const auto &[name, weight] : weights)
    entries.push_back({name, weight->type, weight->shape});

  SafetensorsWriter file(output, entries);
  std::vector<std::byte> bytes;
  for (size_t i = 0; i < entries.size(); ++i) {
    const IndexedTensor &weight = *weights.at(entries[i].name);
    int64_t elementBytes = weight.type.getByteWidth();
    forEachChunk(weight, [&](const ShardRegion &chunk) {
      bytes.resize(chunk.getElementCount() * elementBytes);
      saved.readRegion(weight, chunk, std::nullopt, bytes.data());
      file.write(i, chunk.begin * elementBytes, bytes);
    });
  }
  file.commit();
}

} // namespace meshwright::runtime
