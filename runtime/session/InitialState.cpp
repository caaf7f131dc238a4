#include "runtime/session/InitialState.h"

#include "runtime/io/UpdateOffsets.h"
#include "runtime/ranks/Agreement.h"
#include "support/Format.h"

using namespace meshwright::program;

namespace meshwright::runtime {
namespace {

constexpr std::string_view kLoadOperation = "loading the initial state";

std::span<const WeightAlias> getAliases(const Program &program) {
  return program.aliases ? std::span(*program.aliases)
                         : std::span<const WeightAlias>();
}

std::set<std::string> collectWeightNames(const Program &program) {
  std::set<std::string> names;
  for (const Tensor &tensor : program.tensors)
    if (tensor.role == Role::Weight)
      names.insert(tensor.name);
  return names;
}

/// Returns whether the first 65536 elements of `tensor` are equal, as in a
/// tensor of zeros or ones.
bool hasConstantPrefix(SavedTensors &source, const IndexedTensor &tensor) {
  int64_t count = getElementCount(tensor.shape),
          elementBytes = tensor.type.getByteWidth();
  ShardRegion region =
      ShardRegion::createFlat(count, 0, std::min<int64_t>(count, 1 << 16));
  std::vector<std::byte> bytes(region.getElementCount() * elementBytes);
  source.readRegion(tensor, region, std::nullopt, bytes.data());
  return count < 2 ||
         std::equal(bytes.begin() + elementBytes, bytes.end(), bytes.begin());
}

/// Returns the weight in `weightNames` whose values equal `unused`, for a model
/// that does not declare its aliases. Files store a tied matrix under each
/// name, and saving `unused` unchanged would discard the training of the tied
/// weight.
std::optional<std::string>
findTiedWeight(SavedTensors &source, const IndexedTensor &unused,
               const std::set<std::string> &weightNames) {
  if (unused.shape.size() < 2 || hasConstantPrefix(source, unused))
    return std::nullopt;
  for (const std::string &name : weightNames)
    if (const IndexedTensor *weight = source.findTensor(Role::Weight, name);
        weight && source.areEqual(*weight, unused))
      return name;
  return std::nullopt;
}

} // namespace

/// Returns the saved tensor that `tensor` is loaded from, or null if it keeps
/// the value of its initializer.
const IndexedTensor *
InitialStateLoader::findSource(const SavedTensors &source,
                               const Tensor &tensor) const {
  bool loadsOnlyWeights = program.isEvaluation || !source.isCheckpoint();
  // The saved value of a constant may be for other input shapes.
  if (tensor.isConstant && options.providedWeights.contains(tensor.name))
    return nullptr;
  if (!isState(tensor.role) ||
      (loadsOnlyWeights && tensor.role != Role::Weight))
    return nullptr;
  const IndexedTensor *found = source.findTensor(tensor.role, tensor.name);
  for (const WeightAlias &alias : getAliases(program))
    if (!found && tensor.role == Role::Weight &&
        alias.weightName == tensor.name)
      found = source.findTensor(Role::Weight, alias.name);
  // The first step calibrates the scales of other FP8 layers.
  if (found && tensor.role == Role::Counter && tensor.name == kFp8RangesName &&
      found->shape != tensor.shape)
    return nullptr;
  // A counter may be missing: the loss scale, for example, exists only in f16.
  if (!found && (tensor.role == Role::Counter ||
                 options.providedWeights.contains(tensor.name)))
    return nullptr;
  // A weight that was frozen starts with new optimizer state.
  if (!found && tensor.role == Role::OptimizerState &&
      !trainedWeights.empty() &&
      !trainedWeights.contains(getWeightName(tensor.name)) &&
      source.findTensor(Role::Weight, getWeightName(tensor.name)))
    return nullptr;
  const std::string &location = source.getPath().native();
  if (!found)
    throwInputError(
        location, "there is no {} \"{}\"{}", getRoleName(tensor.role),
        tensor.name,
        tensor.role == Role::OptimizerState
            ? "; to change the optimizer, load the result of 'meshwright merge'"
            : "");
  if (found->shape != tensor.shape || !found->type.isConvertibleTo(tensor.type))
    throwInputError(location, "\"{}\" is {}{}, but the model needs {}{}",
                    tensor.name, found->type.getName(), found->shape,
                    getTypeName(tensor.type), tensor.shape);
  return found;
}

void InitialStateLoader::checkUpdateOffsets(const SavedTensors &source) const {
  UpdateOffsets offsets = findUpdateOffsets(source);
  for (const Tensor &tensor : program.tensors)
    if (std::string name = getWeightName(tensor.name);
        tensor.role == Role::OptimizerState &&
        tensor.updateOffset != offsets[name])
      throwInputError(source.getPath().native(),
                      "\"{}\" was frozen for {} updates, but the program was "
                      "compiled for {}; "
                      "compile it again with --load and this checkpoint",
                      name, offsets[name], tensor.updateOffset);
}

void InitialStateLoader::checkTiedWeights(SavedTensors &source) const {
  std::map<std::string, const IndexedTensor *> firstSourceByWeight;
  for (const WeightAlias &alias : getAliases(program)) {
    const IndexedTensor *&first =
        firstSourceByWeight
            .try_emplace(alias.weightName,
                         source.findTensor(Role::Weight, alias.weightName))
            .first->second;
    const IndexedTensor *other = source.findTensor(Role::Weight, alias.name);
    if (first && other && !source.areEqual(*first, *other))
      throwInputError(source.getPath().native(),
                      "\"{}\" and \"{}\" differ, but the model ties them; "
                      "untie them in the model, or remove one from the file",
                      first->name, other->name);
    first = first ? first : other;
  }
}

HostState
InitialStateLoader::buildHostState(const SavedTensors *savedTensors) const {
  HostState state;
  for (const WeightAlias &alias : getAliases(program))
    state.aliases[alias.name] = alias.weightName;
  for (const Tensor &tensor : program.tensors)
    if (!(savedTensors && findSource(*savedTensors, tensor)) &&
        tensor.isExternal)
      state.missingWeights.insert(tensor.name);
  if (!savedTensors)
    return state;

  SavedTensors source = *savedTensors;
  checkTiedWeights(source);
  const CheckpointMetadata &metadata = source.getMetadata();
  std::set<std::string> weightNames = collectWeightNames(program);
  for (const auto &[alias, weight] : metadata.aliases)
    if (!weightNames.contains(alias) && !state.aliases.contains(weight))
      state.aliases.try_emplace(alias, weight);
  std::set<SavedTensors::Key> programTensors;
  for (const Tensor &tensor : program.tensors)
    programTensors.emplace(tensor.role, tensor.name);

  for (const auto &[key, tensor] : source.getTensors()) {
    if (programTensors.contains(key) || tensor.role == Role::Counter ||
        metadata.constants.contains(tensor.name))
      continue;
    if (!metadata.unusedWeights.contains(tensor.name))
      state.droppedTensor =
          std::format("the {} \"{}\"", getRoleName(tensor.role), tensor.name);
    if (tensor.role != Role::Weight || !options.keepsUnusedWeights)
      continue;
    if (auto alias = state.aliases.find(tensor.name);
        alias != state.aliases.end()) {
      // A file may store an unused tied weight only under its alias.
      if (weightNames.contains(alias->second) ||
          source.findTensor(Role::Weight, alias->second))
        continue;
      state.aliases.erase(alias);
    }
    if (auto tied = program.aliases || source.isCheckpoint()
                        ? std::nullopt
                        : findTiedWeight(source, tensor, weightNames))
      state.aliases[tensor.name] = *tied;
    else
      state.unusedWeights[tensor.name] = {tensor.type, tensor.shape};
  }
  if (!program.isEvaluation)
    state.base = BaseModel(program, source);
  if (source.isCheckpoint() && !program.isEvaluation) {
    checkUpdateOffsets(source);
    state.dataPosition = metadata.dataPosition;
    state.loadedCheckpoint = source.getFingerprint();
  }
  return state;
}

const SavedTensors *InitialStateLoader::openSavedTensors() const {
  std::call_once(openFlag, [&] {
    if (!options.path.empty() &&
        (!options.isOptional || hasIndex(options.path))) {
      std::set<std::string> names = collectWeightNames(program);
      for (const WeightAlias &alias : getAliases(program))
        names.insert({alias.name, alias.weightName});
      saved.emplace(options.path, names, options.savedNames);
      trainedWeights = findTrainedWeights(*saved);
    }
    hostState = buildHostState(saved ? &*saved : nullptr);
  });
  return saved ? &*saved : nullptr;
}

HostState InitialStateLoader::prepareHostState(Transport &transport) const {
  runOnAllRanks(transport, kLoadOperation, [&] { openSavedTensors(); });
  std::vector<uint64_t> fingerprints =
      transport.allGather(saved ? saved->getFingerprint() : 0, kLoadOperation);
  if (auto rank = findMismatchedRank(fingerprints, std::identity()))
    throwInputError(options.path.empty() ? kNoLocation : options.path.native(),
                    "rank {} does not load the same tensors as rank 0; all "
                    "hosts must share the checkpoint or the weights",
                    *rank);
  return hostState;
}

void InitialStateLoader::initializeExecutor(Executor &executor,
                                            HostState preparedState) const {
  executor.run(Section::Initialize);
  auto loadTensors = [&] {
    SavedTensors source = *saved;
    std::vector<std::byte> bytes;
    for (int32_t i = 0; i < std::ssize(program.tensors); ++i) {
      const IndexedTensor *tensor = findSource(source, program.tensors[i]);
      if (!tensor)
        continue;
      for (const Shard &shard : executor.getShards(i)) {
        bytes.resize(shard.bytes);
        source.readRegion(*tensor, shard.region, program.tensors[i].type,
                          bytes.data());
        executor.write(shard, bytes);
      }
    }
    if (int64_t stepCount = executor.readStepCount(); stepCount < 0)
      throwInputError(
          options.path.native(),
          "the checkpoint's step is negative ({}); the checkpoint is corrupt",
          stepCount);
    if (executor.getTransport().getRank() != 0)
      return;
    for (auto &[name, weight] : preparedState.unusedWeights) {
      int64_t count = getElementCount(weight.shape);
      weight.bytes.resize(count * weight.type.getByteWidth());
      source.readRegion(*source.findTensor(Role::Weight, name),
                        ShardRegion::createFlat(count, 0, count), std::nullopt,
                        weight.bytes.data());
    }
  };
  if (saved)
    runOnAllRanks(executor.getTransport(), kLoadOperation, loadTensors);
  executor.getHostState() = std::move(preparedState);
  executor.run(Section::RefreshWeights);
}

} // namespace meshwright::runtime
