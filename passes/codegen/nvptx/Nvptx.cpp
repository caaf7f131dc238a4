#include "passes/codegen/nvptx/Nvptx.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Module.h"

#include <format>

using namespace llvm;
using meshwright::exec::KernelOp;

namespace meshwright {

llvm::Function *createGpuFunction(KernelOp kernel, Module &module,
                                  IRBuilder<> &b, int64_t threadCount,
                                  size_t extraPointerCount) {
  SmallVector<Type *> types(kernel.getOperandCount(),
                            b.getPtrTy(kGlobalAddressSpace));
  types.resize(kernel.getAlignments().size(), b.getInt64Ty());
  types.append(extraPointerCount, b.getPtrTy());
  auto *function = llvm::Function::Create(
      FunctionType::get(b.getVoidTy(), types, /*isVarArg=*/false),
      GlobalValue::ExternalLinkage, kernel.getSymName(), module);
  function->setCallingConv(CallingConv::PTX_Kernel);
  function->addFnAttr("nvvm.reqntid", std::to_string(threadCount));
  b.SetInsertPoint(BasicBlock::Create(b.getContext(), "", function));
  return function;
}

/// Emits one `ld.global.cs` into `words`, or one `st.global.cs` of `words`.
static void emitStreamingAccess(IRBuilder<> &b, bool isLoad, Value *address,
                                Type *wordType,
                                MutableArrayRef<Value *> words) {
  // PTX has no 8-bit registers.
  unsigned bitWidth = wordType->getIntegerBitWidth();
  Type *registerType = b.getIntNTy(std::max(bitWidth, 16U));
  std::string constraints;
  SmallVector<std::string> registers;
  SmallVector<Value *> inputs;
  for (auto [index, word] : enumerate(words)) {
    constraints +=
        std::format("{}{},", isLoad ? "=" : "", bitWidth == 32 ? 'r' : 'h');
    registers.push_back(std::format("${}", index));
    if (!isLoad)
      inputs.push_back(b.CreateZExt(word, registerType));
  }
  inputs.push_back(address);

  bool isVector = words.size() > 1;
  std::string type = std::format(
      "{}.b{}", isVector ? ".v" + utostr(words.size()) : "", bitWidth);
  std::string data = "{" + join(registers, ", ") + "}";
  std::string text =
      isLoad ? std::format("ld.global.cs{} {}, ${};", type, data, words.size())
             : std::format("st.global.cs{} ${}, {};", type, words.size(), data);
  Type *resultType =
      !isLoad ? b.getVoidTy()
      : isVector
          ? StructType::get(b.getContext(),
                            SmallVector<Type *>(words.size(), registerType))
          : registerType;
  auto *signature = FunctionType::get(
      resultType,
      map_to_vector(inputs, [](Value *input) { return input->getType(); }),
      /*isVarArg=*/false);
  CallInst *call =
      b.CreateCall(InlineAsm::get(signature, text, constraints + "*m,~{memory}",
                                  /*hasSideEffects=*/true),
                   inputs);
  call->addParamAttr(
      inputs.size() - 1,
      Attribute::get(b.getContext(), Attribute::ElementType,
                     FixedVectorType::get(wordType, words.size())));
  if (isLoad)
    for (auto [index, word] : enumerate(words))
      word = b.CreateTrunc(isVector ? b.CreateExtractValue(call, index) : call,
                           wordType);
}

/// Splits `access` into the widest instructions that its alignment allows.
static void lowerNontemporalAccess(Instruction &access) {
  constexpr uint64_t kMaxAccessBytes = 16, kMaxWordBytes = 4;
  IRBuilder<> b(&access);
  bool isLoad = isa<LoadInst>(access);
  Type *type = getLoadStoreType(&access);
  uint64_t totalBytes = type->getPrimitiveSizeInBits() / 8;
  uint64_t accessBytes =
      std::gcd(totalBytes, std::min(getLoadStoreAlignment(&access).value(),
                                    kMaxAccessBytes));
  uint64_t wordBytes = std::min(accessBytes, kMaxWordBytes);
  auto *wordsType =
      FixedVectorType::get(b.getIntNTy(8 * wordBytes), totalBytes / wordBytes);
  Value *vector = isLoad ? PoisonValue::get(wordsType)
                         : b.CreateBitCast(access.getOperand(0), wordsType);
  for (uint64_t offset = 0; offset < totalBytes; offset += accessBytes) {
    SmallVector<Value *> words(accessBytes / wordBytes);
    if (!isLoad)
      for (auto [index, word] : enumerate(words))
        word = b.CreateExtractElement(vector, offset / wordBytes + index);
    emitStreamingAccess(
        b, isLoad,
        b.CreateConstInBoundsGEP1_64(
            b.getInt8Ty(), getLoadStorePointerOperand(&access), offset),
        wordsType->getElementType(), words);
    if (isLoad)
      for (auto [index, word] : enumerate(words))
        vector =
            b.CreateInsertElement(vector, word, offset / wordBytes + index);
  }
  if (isLoad)
    access.replaceAllUsesWith(b.CreateBitCast(vector, type));
  access.eraseFromParent();
}

void lowerNontemporalAccesses(llvm::Function &function) {
  for (Instruction &instruction : make_early_inc_range(instructions(function)))
    if (instruction.hasMetadata(LLVMContext::MD_nontemporal))
      lowerNontemporalAccess(instruction);
}

} // namespace meshwright
