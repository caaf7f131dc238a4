#include "passes/serialize/WriteProgram.h"

#include "passes/analysis/StepFunction.h"
#include "passes/codegen/cpu/HostLevel.h"
#include "passes/import/Metadata.h"
#include "passes/optimizer/ShareWeights.h"
#include "passes/strategy/Settings.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace meshwright::exec;

namespace meshwright {
namespace {

/// Appends each distinct item to a list once, and returns its index.
template <typename Item>
class Interner {
public:
  explicit Interner(std::vector<Item> &items) : items(items) {}

  int32_t getIndex(const Item &item) {
    auto [found, isNew] = indices.try_emplace(item, items.size());
    if (isNew)
      items.push_back(item);
    return found->second;
  }

private:
  std::vector<Item> &items;
  std::map<Item, int32_t> indices;
};

/// The indices of the entries in the program's tables, which all ranks share.
struct ProgramTables {
  explicit ProgramTables(program::Program &program)
      : groups(program.processGroups), labels(program.launchLabels) {}

  Interner<std::vector<int32_t>> groups;
  Interner<std::string> labels;
  llvm::DenseMap<Location, int32_t> labelByLocation;
  llvm::DenseMap<StringAttr, int32_t> kernels;
  llvm::DenseMap<std::pair<Attribute, unsigned>, int32_t> tensors;
  bool tf32 = false;

  static auto getCacheKey(TensorAttr tensor) {
    return std::pair<Attribute, unsigned>(
        tensor.getLabel(), static_cast<unsigned>(tensor.getRole()));
  }
};

class RankProgramWriter : public CallSerializer {
public:
  RankProgramWriter(func::FuncOp function, ProgramTables &tables)
      : tables(tables) {
    llvm::append_range(
        result.ranks, function->getAttrOfType<DenseI64ArrayAttr>(kRanksAttrName)
                          .asArrayRef());
    for (Operation &op : function.front())
      llvm::TypeSwitch<Operation *>(&op)
          .Case([&](FragmentOp fragment) {
            result.fragments.push_back({fragment.getLabel().str()});
            for (LaunchOp launch : fragment.getLaunches())
              result.fragments.back().launches.push_back(convertLaunch(launch));
          })
          .Case([&](BindTensorOp expose) { addShardBinding(expose); })
          .Case([&](MetricsBufferOp reports) {
            result.metricsOffset = getArenaOffset(reports.getBuffer());
          })
          .Case([&](ScheduleOp schedule) { addTasks(schedule); });
  }

  program::RankProgram result;

private:
  program::RankDependentInt
  convertNumber(const RankDependentInt &number) override {
    if (number.isConstant())
      return {number.constant};
    auto [found, isNew] = valueTableIndices.try_emplace(
        {number.byRank, number.byMicroBatch}, result.valueTables.size());
    if (isNew)
      result.valueTables.push_back({number.byRank, number.byMicroBatch});
    return {number.constant, found->second};
  }
  program::RankDependentInt convertNumber(Attribute number) {
    return convertNumber(cast<RankDependentIntAttr>(number).getValue());
  }

  static int64_t getArenaOffset(Value buffer) {
    return buffer.getDefiningOp<BufferOp>().getOffsetAttr().getInt();
  }
  static program::MemorySpace getMemorySpace(Value buffer) {
    return buffer.getDefiningOp<BufferOp>().getHost()
               ? program::MemorySpace::Host
               : program::MemorySpace::Device;
  }
  program::RankDependentInt getByteAddress(Value buffer,
                                           const RankDependentInt &element) {
    RankDependentInt address =
        element * getByteWidth(exec::getScalarType(buffer));
    address.constant += getArenaOffset(buffer);
    return convertNumber(address);
  }

  void addShardBinding(BindTensorOp op) {
    ShardAttr shard = op.getShard();
    program::TensorShardBinding binding{
        tables.tensors.at(ProgramTables::getCacheKey(op.getTensor()))};
    for (auto [size, extent, offset] :
         llvm::zip(shard.getSizes().asArrayRef(),
                   shard.getExtents().asArrayRef(), shard.getOffsets()))
      binding.factors.push_back({size, extent, convertNumber(offset)});
    binding.begin = convertNumber(op.getBegin());
    binding.end = convertNumber(op.getEnd());
    binding.space = getMemorySpace(op.getStorage());
    binding.offset = getByteAddress(op.getStorage(), op.getOffset().getValue());
    binding.replicaIndex = convertNumber(shard.getReplica());
    binding.firstMicroBatch = static_cast<int32_t>(shard.getFirstMicroBatch());
    binding.microBatchCount = static_cast<int32_t>(shard.getMicroBatches());
    result.shardBindings.push_back(binding);
  }

  void addTasks(ScheduleOp op) {
    result.deviceArenaBytes = op.getDeviceArenaBytes().value();
    result.deviceStateBytes = op.getDeviceStateBytes().value();
    result.hostArenaBytes = op.getHostArenaBytes().value();
    for (auto buffer : op->getBlock()->getOps<BufferOp>())
      if (buffer.getAccumulator())
        result.accumulators.push_back({getMemorySpace(buffer),
                                       getArenaOffset(buffer),
                                       getSizeInBytes(buffer)});
    for (auto [section, tasks] :
         {std::pair(&result.initialize, op.getInitializeTasks()),
          {&result.refreshWeights, op.getRefreshWeightsTasks()},
          {&result.gradients, op.getGradientTasks()},
          {&result.update, op.getUpdateTasks()}})
      for (auto task : tasks.getAsRange<TaskAttr>())
        section->push_back({task.getFragment(), task.getMicroBatch(),
                            task.getFrames()
                                ? task.getFrames().asArrayRef().vec()
                                : std::vector<int64_t>()});
  }

  bool allowsTf32() const override { return tables.tf32; }

  program::RankDependentInt getGroupIndex(dist::MeshAttr meshAttr,
                                          DenseI32ArrayAttr axes) override {
    auto [found, isNew] = groups.try_emplace({meshAttr, axes});
    if (!isNew)
      return found->second;
    const dist::Mesh &mesh = meshAttr.getValue();
    llvm::DenseMap<int64_t, int64_t> groupIndexByRank;
    RankDependentInt index;
    for (int64_t rank : result.ranks) {
      if (!groupIndexByRank.contains(rank)) {
        std::vector<int64_t> members = mesh.getGroup(rank, axes);
        int32_t group =
            tables.groups.getIndex({members.begin(), members.end()});
        for (int64_t member : members)
          groupIndexByRank[member] = group;
      }
      index.byRank.push_back(groupIndexByRank[rank]);
    }
    return found->second = convertNumber(index);
  }

  /// Returns the index of a label such as "nn.linear h.0.mlp model.mlir:14:8".
  int32_t internLabel(Location location) {
    auto [found, isNew] = tables.labelByLocation.try_emplace(location);
    if (!isNew)
      return found->second;
    std::string label;
    for (auto named = dyn_cast<NameLoc>(location); named;
         named = dyn_cast<NameLoc>(named.getChildLoc()))
      label += named.getName().str() + " ";
    return found->second = tables.labels.getIndex(
               StringRef(label + formatSourceLocation(location)).trim().str());
  }

  program::Launch convertLaunch(LaunchOp op) {
    program::Launch launch{
        {}, {}, toProgramEnum(op.getStream()), internLabel(op.getLoc())};
    for (auto [index, buffer] : llvm::enumerate(op.getOperands())) {
      IntegerAttr frame = buffer.getDefiningOp<BufferOp>().getFrameAttr();
      BufferAccessAttr reach = op.getBufferAccess(index);
      launch.operands.push_back(
          {getMemorySpace(buffer),
           frame ? static_cast<int32_t>(frame.getInt()) : -1,
           getByteAddress(buffer, getStartOffset(reach)),
           getIndexMap(reach).getSpan() *
               getByteWidth(exec::getScalarType(buffer)),
           op.readsOperand(index), op.writesOperand(index)});
    }
    if (Operation *call = op.getLibraryCall()) {
      cast<LibraryCallOp>(call).serialize(*this, launch);
      return launch;
    }
    program::KernelCall call{tables.kernels.at(op.getKernelAttr().getAttr())};
    for (Attribute scalar : op.getScalars())
      call.scalars.push_back(convertNumber(scalar));
    launch.call = std::move(call);
    return launch;
  }

  ProgramTables &tables;
  std::map<std::pair<std::vector<int64_t>, std::vector<int64_t>>, int32_t>
      valueTableIndices;
  llvm::DenseMap<std::pair<Attribute, Attribute>, program::RankDependentInt>
      groups;
};

/// Fills `program.tensors`. Inputs come first, in the model's argument order.
void writeTensors(ModuleOp module, program::Program &program,
                  ProgramTables &tables) {
  llvm::DenseMap<Attribute, size_t> inputs;
  if (auto names = module->getAttrOfType<ArrayAttr>(kInputsAttrName))
    for (Attribute name : names)
      inputs.try_emplace(name, inputs.size());
  SmallVector<BindTensorOp> ops;
  for (auto function : module.getOps<func::FuncOp>())
    llvm::append_range(ops, function.getOps<BindTensorOp>());
  std::ranges::stable_sort(ops, {}, [&](BindTensorOp op) {
    return op.getTensor().getRole() == Role::Input
               ? inputs.lookup(op.getTensor().getLabel())
               : inputs.size();
  });
  for (BindTensorOp op : ops) {
    TensorAttr tensor = op.getTensor();
    if (!tables.tensors
             .try_emplace(ProgramTables::getCacheKey(tensor),
                          program.tensors.size())
             .second)
      continue;
    program.tensors.push_back(
        {tensor.getLabel().str(), toProgramEnum(tensor.getRole()),
         getProgramElementType(op.getStorage()),
         tensor.getShape().asArrayRef().vec(),
         formatSourceLocation(op.getLoc()),
         tensor.getScale() ? tensor.getScale().getValueAsDouble() : 1,
         tensor.getLimit()});
    if (tensor.getIgnored())
      program.tensors.back().ignoreIndex = tensor.getIgnored().getInt();
  }
}

void writeKernels(ModuleOp module, program::Program &program,
                  ProgramTables &tables) {
  for (auto op : module.getOps<KernelOp>()) {
    tables.kernels[op.getSymNameAttr()] =
        static_cast<int32_t>(program.kernels.size());
    program::Kernel &kernel = program.kernels.emplace_back(
        op.getSymName().str(),
        op.getHost() ? program::Device::Cpu : program.device);
    if (KernelCodeAttr code = op.getCodeAttr()) {
      kernel.code = code.getBytes().str();
      kernel.entryOffset = code.getEntry();
      kernel.blockCount = code.getBlocks();
      kernel.threadsPerBlock = code.getThreads();
    }
    if (FusedGemmAttr gemm = op.getFusedGemmAttr())
      kernel.fusedGemm = {.storesGemmOutput = gemm.getStoresOutput()};
    if (FusedGemmCodeAttr code = op.getFusedCodeAttr())
      kernel.fusedGemm = {code.getBytes().str(), code.getMaxClusters(),
                          code.getThreads(), code.getSharedBytes(),
                          kernel.fusedGemm &&
                              kernel.fusedGemm->storesGemmOutput};
    if (kernel.device == program::Device::Cpu)
      program.hostIsaLevel = getHostLevel();
    for (Operation &inner : op.getRegion().front())
      program.reducedPrecision |= llvm::any_of(inner.getResultTypes(), isHalf);
  }
}

} // namespace

program::Program writeProgram(ModuleOp module) {
  Settings settings = Settings::fromModule(module);
  program::Program program{
      .device = settings.device,
      .rankCount = static_cast<int32_t>(countRanks(module)),
      .microBatchCount = static_cast<int32_t>(settings.microBatches),
      .isEvaluation = settings.evaluate,
      .accumulates = settings.accumulate,
      .sharesWeights = sharesWeights(module),
      .deterministic = settings.deterministic,
      .gpuArchitecture = settings.getTarget().gpuArchitecture,
      .seed = static_cast<uint64_t>(settings.seed)};
  ProgramTables tables(program);
  tables.tf32 = program.reducedPrecision =
      settings.precision == Strategy::Precision::TF32 &&
      settings.getTarget().isGpu();
  writeTensors(module, program, tables);
  for (program::Tensor &tensor : program.tensors) {
    tensor.isConstant = tensor.role == program::Role::Weight &&
                        settings.isConstant(tensor.name);
    if (tensor.role == program::Role::OptimizerState)
      tensor.updateOffset = settings.optimizer.getUpdateOffset(
          StringRef(tensor.name).split('/').second);
  }
  if (auto layout = module->getAttrOfType<StringAttr>(kWeightLayoutAttrName))
    program.weightLayout = layout.str();
  writeMetadata(module, program);
  if (settings.optimizer.decay != Strategy::Optimizer::Decay::None &&
      settings.optimizer.finalRatio == 0 && !settings.evaluate)
    program.learningRateScheduleEnd = settings.optimizer.totalSteps;
  writeKernels(module, program, tables);
  for (auto function : module.getOps<func::FuncOp>())
    program.rankPrograms.push_back(
        std::move(RankProgramWriter(function, tables).result));
  return program;
}

} // namespace meshwright
