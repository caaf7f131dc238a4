#include "passes/codegen/Fp8Conversions.h"

#include "llvm/Analysis/VectorUtils.h"
#include "llvm/IR/InlineAsm.h"

#include <cmath>
#include <format>

using namespace llvm;

namespace meshwright {
namespace {

constexpr int kF32MantissaBits = 23, kF32ExponentBias = 127;
constexpr uint64_t kSignBit = 0x80, kMagnitudeMask = 0x7f;

struct Fp8Format {
  explicit Fp8Format(mlir::FloatType type)
      : mantissaBits(static_cast<int>(type.getFPMantissaWidth()) - 1),
        minExponent(APFloat::semanticsMinExponent(type.getFloatSemantics())),
        maxValue(APFloat::getLargest(type.getFloatSemantics())) {}

  /// Returns the number of mantissa bits that f32 has in addition.
  int getShift() const { return kF32MantissaBits - mantissaBits; }
  /// Returns the difference of the exponent biases, in the FP8 exponent field.
  int getRebias() const {
    return (kF32ExponentBias - 1 + minExponent) << mantissaBits;
  }
  double getSubnormalStep() const {
    return std::ldexp(1, minExponent - mantissaBits);
  }

  int mantissaBits, minExponent;
  APFloat maxValue;
};

const char *getPtxName(mlir::FloatType type) {
  return isa<mlir::Float8E5M2Type>(type) ? "e5m2" : "e4m3";
}

/// `x` has a multiple of four lanes.
Value *emitGpuWidening(IRBuilder<> &b, Value *x, mlir::FloatType type) {
  unsigned wordCount =
      cast<FixedVectorType>(x->getType())->getNumElements() / 4;
  std::string text =
      std::format("{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; "
                  "cvt.rn.f16x2.{0}x2 $0, low; cvt.rn.f16x2.{0}x2 $1, high; }}",
                  getPtxName(type));
  Type *i32 = b.getInt32Ty();
  auto *widen = InlineAsm::get(
      FunctionType::get(StructType::get(i32, i32), i32, /*isVarArg=*/false),
      text, "=r,=r,r", /*hasSideEffects=*/false);
  Value *words = b.CreateBitCast(x, FixedVectorType::get(i32, wordCount)),
        *pairs = PoisonValue::get(FixedVectorType::get(i32, 2 * wordCount));
  for (unsigned word : seq(wordCount)) {
    Value *results = b.CreateCall(widen, b.CreateExtractElement(words, word));
    for (unsigned half : {0, 1})
      pairs = b.CreateInsertElement(pairs, b.CreateExtractValue(results, half),
                                    2 * word + half);
  }
  return b.CreateFPExt(
      b.CreateBitCast(pairs, x->getType()->getWithNewType(b.getHalfTy())),
      x->getType()->getWithNewType(b.getFloatTy()));
}

/// Returns the four FP8 values of `lanes` as one word.
Value *emitPackedRounding(IRBuilder<> &b, ArrayRef<Value *> lanes,
                          mlir::FloatType type) {
  std::string text = std::format(
      "{{ .reg .b16 low, high; cvt.rn.satfinite.{0}x2.f32 low, $2, $1; "
      "cvt.rn.satfinite.{0}x2.f32 high, $4, $3; mov.b32 $0, {{low, high}}; }}",
      getPtxName(type));
  auto *signature =
      FunctionType::get(b.getInt32Ty(), SmallVector<Type *>(4, b.getFloatTy()),
                        /*isVarArg=*/false);
  return b.CreateCall(
      InlineAsm::get(signature, text, "=r,f,f,f,f", /*hasSideEffects=*/false),
      lanes);
}

Value *emitGpuRounding(IRBuilder<> &b, Value *x, mlir::FloatType type) {
  auto *vectorType = dyn_cast<FixedVectorType>(x->getType());
  if (!vectorType)
    return b.CreateTrunc(emitPackedRounding(b, {x, x, x, x}, type),
                         b.getInt8Ty());
  unsigned laneCount = vectorType->getNumElements(),
           wordCount = divideCeil(laneCount, 4);
  Value *words =
      PoisonValue::get(FixedVectorType::get(b.getInt32Ty(), wordCount));
  for (unsigned word : seq(wordCount)) {
    auto lanes = map_to_vector(seq(4 * word, 4 * word + 4), [&](unsigned lane) {
      return b.CreateExtractElement(x, std::min(lane, laneCount - 1));
    });
    words =
        b.CreateInsertElement(words, emitPackedRounding(b, lanes, type), word);
  }
  Value *bytes = b.CreateBitCast(
      words, FixedVectorType::get(b.getInt8Ty(), 4 * wordCount));
  return laneCount % 4 == 0 ? bytes
                            : b.CreateShuffleVector(
                                  bytes, createSequentialMask(0, laneCount, 0));
}

} // namespace

Value *emitRoundToFp8(IRBuilder<> &b, bool onGpu, Value *x,
                      mlir::FloatType type) {
  if (onGpu)
    return emitGpuRounding(b, x, type);
  Fp8Format format(type);
  Type *floats = x->getType(), *words = floats->getWithNewType(b.getInt32Ty());
  Constant *maxValue =
      ConstantFP::get(floats, format.maxValue.convertToDouble());
  Value *magnitude = b.CreateUnaryIntrinsic(Intrinsic::fabs, x);
  magnitude =
      b.CreateSelect(b.CreateFCmpOLT(magnitude, maxValue), magnitude, maxValue);
  Value *bits = b.CreateBitCast(magnitude, words);
  Value *roundingBias =
      b.CreateAdd(b.CreateAnd(b.CreateLShr(bits, format.getShift()), 1),
                  ConstantInt::get(words, (1U << (format.getShift() - 1)) - 1));
  Value *normal = b.CreateSub(
      b.CreateLShr(b.CreateAdd(bits, roundingBias), format.getShift()),
      ConstantInt::get(words, format.getRebias()));
  // The last place of this sum is the step between subnormal values.
  Value *sum = b.CreateFAdd(
      magnitude, ConstantFP::get(floats, std::ldexp(format.getSubnormalStep(),
                                                    kF32MantissaBits)));
  Value *subnormal = b.CreateAnd(b.CreateBitCast(sum, words), kMagnitudeMask);
  Value *isSubnormal = b.CreateFCmpOLT(
      magnitude, ConstantFP::get(floats, std::ldexp(1, format.minExponent)));
  Value *sign =
      b.CreateAnd(b.CreateLShr(b.CreateBitCast(x, words), 24), kSignBit);
  Value *rounded =
      b.CreateOr(b.CreateSelect(isSubnormal, subnormal, normal), sign);
  return b.CreateTrunc(b.CreateSelect(b.CreateFCmpUNO(x, x),
                                      ConstantInt::get(words, kMagnitudeMask),
                                      rounded),
                       floats->getWithNewType(b.getInt8Ty()));
}

Value *emitWidenFp8(IRBuilder<> &b, bool onGpu, Value *x,
                    mlir::FloatType type) {
  if (onGpu && x->getType()->getPrimitiveSizeInBits() % 32 == 0)
    return emitGpuWidening(b, x, type);
  Fp8Format format(type);
  Type *floats = x->getType()->getWithNewType(b.getFloatTy()),
       *words = floats->getWithNewType(b.getInt32Ty());
  Value *bits = b.CreateZExt(x, words),
        *magnitude = b.CreateAnd(bits, kMagnitudeMask);
  Value *normal = b.CreateBitCast(
      b.CreateShl(
          b.CreateAdd(magnitude, ConstantInt::get(words, format.getRebias())),
          format.getShift()),
      floats);
  Value *subnormal =
      b.CreateFMul(b.CreateSIToFP(magnitude, floats),
                   ConstantFP::get(floats, format.getSubnormalStep()));
  Value *value = b.CreateSelect(
      b.CreateICmpULT(magnitude,
                      ConstantInt::get(words, 1U << format.mantissaBits)),
      subnormal, normal);
  value = b.CreateSelect(
      b.CreateICmpEQ(magnitude, ConstantInt::get(words, kMagnitudeMask)),
      ConstantFP::getNaN(floats), value);
  return b.CreateSelect(b.CreateICmpEQ(bits, magnitude), value,
                        b.CreateFNeg(value));
}

} // namespace meshwright
