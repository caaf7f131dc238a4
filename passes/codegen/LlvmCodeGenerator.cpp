#include "passes/codegen/LlvmCodeGenerator.h"

#include "passes/codegen/cpu/HostLevel.h"
#include "passes/codegen/nvptx/Nvptx.h"
#include "program/GpuTarget.h"

#include "llvm/ExecutionEngine/RuntimeDyld.h"
#include "llvm/IR/Dominators.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Utils/PromoteMemToReg.h"

#include <format>
#include <mutex>

using namespace llvm;

namespace meshwright {

int getHostLevel() { return __builtin_cpu_supports("x86-64-v4") ? 4 : 3; }

namespace {

/// Links an object file's sections into one contiguous block. All references
/// between sections are PC-relative, so the block runs at any address.
class ObjectLinker : public RuntimeDyld::MemoryManager,
                     public LegacyJITSymbolResolver {
public:
  CompiledCode link(StringRef object, StringRef entry) {
    memory.resize(2 * object.size() / sizeof(CacheLine) + 64);
    auto file = cantFail(object::ObjectFile::createObjectFile({object, entry}));
    RuntimeDyld linker(*this, *this);
    linker.loadObject(*file);
    linker.resolveRelocations();
    if (linker.hasError())
      reportFatalInternalError(linker.getErrorString());
    return {std::string(reinterpret_cast<const char *>(getBaseAddress()),
                        usedBytes),
            static_cast<uint8_t *>(linker.getSymbolLocalAddress(entry)) -
                getBaseAddress()};
  }

  uint8_t *allocateCodeSection(uintptr_t size, unsigned alignment, unsigned,
                               StringRef) override {
    usedBytes = alignTo(usedBytes, std::max(alignment, 1U)) + size;
    return getBaseAddress() + usedBytes - size;
  }
  uint8_t *allocateDataSection(uintptr_t size, unsigned alignment, unsigned id,
                               StringRef name, bool) override {
    return allocateCodeSection(size, alignment, id, name);
  }
  void registerEHFrames(uint8_t *, uint64_t, size_t) override {}
  void deregisterEHFrames() override {}
  bool finalizeMemory(std::string *) override { return false; }
  bool allowStubAllocation() const override { return false; }

  // Kernels have no external symbols.
  JITSymbol findSymbol(const std::string &) override { return nullptr; }
  JITSymbol findSymbolInLogicalDylib(const std::string &) override {
    return nullptr;
  }

private:
  struct alignas(64) CacheLine {
    std::array<uint8_t, 64> bytes{};
  };

  uint8_t *getBaseAddress() { return memory.front().bytes.data(); }

  std::vector<CacheLine> memory;
  size_t usedBytes = 0;
};

void promoteAllocas(llvm::Function &function) {
  SmallVector<AllocaInst *> allocas;
  for (Instruction &instruction : function.getEntryBlock())
    if (auto *stackSlot = dyn_cast<AllocaInst>(&instruction))
      allocas.push_back(stackSlot);
  DominatorTree dominators(function);
  PromoteMemToReg(allocas, dominators);
}

struct TargetNames {
  std::string triple, architecture, features;
};

TargetNames getTargetNames(CodegenTarget codegenTarget) {
  constexpr const char *kGpuTriple = "nvptx64-nvidia-cuda",
                       *kPtxVersion = "+ptx80";
  switch (codegenTarget) {
  case CodegenTarget::Host:
    return {"x86_64-unknown-linux-gnu",
            std::format("x86-64-v{}", getHostLevel()), ""};
  case CodegenTarget::Gpu:
    return {kGpuTriple, getGpuTarget(program::GpuArchitecture::Sm80).name,
            kPtxVersion};
  case CodegenTarget::Fp8Gpu:
    return {kGpuTriple, "sm_89", "+ptx81"};
  case CodegenTarget::Hopper:
    return {kGpuTriple, getGpuTarget(program::GpuArchitecture::Sm90).name,
            kPtxVersion};
  }
  std::unreachable();
}

std::unique_ptr<TargetMachine>
createTargetMachine(CodegenTarget codegenTarget) {
  static std::once_flag once;
  std::call_once(once, [] {
    for (auto initialize :
         {LLVMInitializeX86TargetInfo, LLVMInitializeX86Target,
          LLVMInitializeX86TargetMC, LLVMInitializeX86AsmPrinter,
          LLVMInitializeNVPTXTargetInfo, LLVMInitializeNVPTXTarget,
          LLVMInitializeNVPTXTargetMC, LLVMInitializeNVPTXAsmPrinter})
      initialize();
  });
  TargetNames names = getTargetNames(codegenTarget);
  Triple triple(names.triple);
  std::string error;
  TargetOptions options;
  options.AllowFPOpFusion = FPOpFusion::Strict;
  // Higher levels gain nothing on a GPU, where the driver optimizes the PTX.
  return std::unique_ptr<TargetMachine>(
      TargetRegistry::lookupTarget(triple, error)
          ->createTargetMachine(triple, names.architecture, names.features,
                                options, Reloc::PIC_, CodeModel::Small,
                                CodeGenOptLevel::Less));
}

} // namespace

CompiledCode compileModule(Module &module, CodegenTarget codegenTarget,
                           bool optimizes) {
  // A target machine is expensive to create, and is not thread-safe.
  thread_local std::array<std::unique_ptr<TargetMachine>, 4> machines;
  auto &machine = machines[std::to_underlying(codegenTarget)];
  if (!machine)
    machine = createTargetMachine(codegenTarget);
  bool forGpu = codegenTarget != CodegenTarget::Host;
  machine->setOptLevel(optimizes ? CodeGenOptLevel::Less
                                 : CodeGenOptLevel::None);
  machine->setFastISel(!optimizes);
  module.setTargetTriple(machine->getTargetTriple());
  module.setDataLayout(machine->createDataLayout());
  llvm::Function &function = *module.begin();
  std::string name = function.getName().str();
  promoteAllocas(function);
  if (forGpu)
    lowerNontemporalAccesses(function);
  SmallString<0> output;
  raw_svector_ostream stream(output);
  legacy::PassManager passes;
  machine->addPassesToEmitFile(passes, stream, nullptr,
                               forGpu ? CodeGenFileType::AssemblyFile
                                      : CodeGenFileType::ObjectFile);
  passes.run(module);
  return forGpu ? CompiledCode{std::string(output)}
                : ObjectLinker().link(output, name);
}

} // namespace meshwright
