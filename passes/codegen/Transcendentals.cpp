#include "passes/codegen/Transcendentals.h"

#include "llvm/IR/InlineAsm.h"

#include <numbers>

using namespace llvm;

namespace meshwright {

using exec::Function;

namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

class TranscendentalEmitter {
public:
  TranscendentalEmitter(IRBuilder<> &builder, bool onGpu, Type *type)
      : b(builder), onGpu(onGpu), type(type),
        intType(type->getWithNewType(b.getInt32Ty())) {}

  /// Computes e^x as 2^n e^r, with |r| <= ln(2) / 2. Underflow is flushed to 0.
  Value *exp(Value *x) {
    Value *exponent = createScale(x, std::numbers::log2e);
    if (onGpu)
      return emitPtxInstruction("ex2.approx.ftz.f32", exponent);
    Value *n = round(
        b.CreateSelect(isLessThan(exponent, 128), exponent, getFloat(128)));
    Value *r = b.CreateFMA(n, getFloat(-0.693359375), x);
    r = b.CreateFMA(n, getFloat(0.693359375 - std::numbers::ln2), r);
    Value *doubledExpR = emitPolynomial(
        r, {2, 2, 1, 1. / 3, 1. / 12, 1. / 60, 1. / 360, 1. / 2520});
    Value *biased = b.CreateAdd(b.CreateFPToSI(n, intType), getInt(126));
    Value *result = b.CreateFMul(
        doubledExpR, b.CreateBitCast(b.CreateShl(biased, 23), type));
    return b.CreateSelect(isLessThan(x, -86), getFloat(0), result);
  }

  Value *sigmoid(Value *x) {
    return reciprocal(b.CreateFAdd(exp(b.CreateFNeg(x)), getFloat(1)));
  }

  /// x is 2^n m with m near 1, and log m is 2 atanh((m - 1) / (m + 1)).
  Value *log(Value *x) {
    constexpr uint32_t kSqrtHalfBits = 0x3f3504f3;
    Value *isSubnormal = isLessThan(x, std::numeric_limits<float>::min());
    Value *bits = b.CreateBitCast(
        b.CreateSelect(isSubnormal, createScale(x, 0x1p24), x), intType);
    Value *n = b.CreateAShr(b.CreateSub(bits, getInt(kSqrtHalfBits)), 23);
    Value *m = b.CreateBitCast(b.CreateSub(bits, b.CreateShl(n, 23)), type);
    Value *mMinusOne = b.CreateFSub(m, getFloat(1));
    Value *s = b.CreateFDiv(mMinusOne, b.CreateFAdd(m, getFloat(1)));
    n = b.CreateSub(n, b.CreateSelect(isSubnormal, getInt(24), getInt(0)));
    Value *nearZero = emitOddPolynomial(s, {2, 2. / 3, 2. / 5, 2. / 7, 2. / 9});
    Value *result = b.CreateFMA(b.CreateSIToFP(n, type),
                                getFloat(std::numbers::ln2), nearZero);
    result = b.CreateSelect(isLessThan(x, kInfinity), result, x);
    result = b.CreateSelect(b.CreateFCmpOEQ(x, getFloat(0)),
                            getFloat(-kInfinity), result);
    return b.CreateSelect(isLessThan(x, 0), ConstantFP::getNaN(type), result);
  }

  /// Reduces `angle`, an f32 value held in a double, modulo 2 pi. Each product
  /// with 28 bits of 1 / (2 pi) is exact, and so is its fractional part.
  Value *reduceLargeAngle(Value *angle) {
    constexpr std::array<uint32_t, 6> kBitsOfTwoOverPi{
        0xa2f9836, 0xe4e4415, 0x29fc275, 0x7d1f534, 0xddc0db6, 0x295993c};
    auto getConstant = [&](double value) {
      return ConstantFP::get(angle->getType(), value);
    };
    Value *revolutions = getConstant(0);
    for (int exponent = -2; uint32_t bits : kBitsOfTwoOverPi) {
      exponent -= 28;
      Value *term =
          b.CreateFMul(angle, getConstant(std::ldexp(bits, exponent)));
      revolutions = b.CreateFAdd(revolutions, b.CreateFSub(term, round(term)));
    }
    return b.CreateFMul(revolutions, getConstant(2 * std::numbers::pi));
  }

  /// Computes sin(x + quadrantOffset * pi / 2), with the range reduction in
  /// f64.
  Value *sin(Value *x, uint32_t quadrantOffset) {
    Type *doubleType = type->getWithNewType(b.getDoubleTy());
    Value *angle = b.CreateFPExt(x, doubleType);
    angle = b.CreateSelect(isLessThan(abs(x), 0x1p20), angle,
                           reduceLargeAngle(angle));
    Value *n = round(
        b.CreateFMul(angle, ConstantFP::get(doubleType, 2 / std::numbers::pi)));
    Value *r = b.CreateFPTrunc(
        b.CreateFMA(n, ConstantFP::get(doubleType, -std::numbers::pi / 2),
                    angle),
        type);
    // Adding 1.5 * 2^52 moves the integer `n` to the low bits of the mantissa.
    Value *low =
        b.CreateBitCast(b.CreateFAdd(n, ConstantFP::get(doubleType, 0x1.8p52)),
                        type->getWithNewType(b.getInt64Ty()));
    Value *quadrant =
        b.CreateAdd(b.CreateTrunc(low, intType), getInt(quadrantOffset));
    Value *sine =
        emitOddPolynomial(r, {1, -1. / 6, 1. / 120, -1. / 5040, 1. / 362880});
    Value *cosine =
        emitPolynomial(b.CreateFMul(r, r), {1, -1. / 2, 1. / 24, -1. / 720,
                                            1. / 40320, -1. / 3628800});
    Value *result =
        b.CreateSelect(b.CreateIsNull(b.CreateAnd(quadrant, 1)), sine, cosine);
    Value *isPositive = b.CreateIsNull(b.CreateAnd(quadrant, 2));
    return b.CreateSelect(isPositive, result, b.CreateFNeg(result));
  }

  Value *tanh(Value *x) {
    Value *nearZero = emitOddPolynomial(
        x, {1, -1. / 3, 2. / 15, -17. / 315, 62. / 2835, -1382. / 155925});
    Value *magnitude = b.CreateFMA(sigmoid(createScale(abs(x), -2)),
                                   getFloat(-2), getFloat(1));
    return selectOddBranch(x, 0.3, nearZero, magnitude);
  }

  /// Uses the Taylor series near 0, else formula 7.1.26 of Abramowitz and
  /// Stegun.
  Value *erf(Value *x) {
    Value *nearZero = createScale(
        emitOddPolynomial(x, {1, -1. / 3, 1. / 10, -1. / 42, 1. / 216}),
        2 * std::numbers::inv_sqrtpi);
    Value *t =
        reciprocal(b.CreateFMA(abs(x), getFloat(0.3275911), getFloat(1)));
    Value *tail = emitPolynomial(t, {0, -0.254829592, 0.284496736, -1.421413741,
                                     1.453152027, -1.061405429});
    Value *gaussian = exp(b.CreateFNeg(b.CreateFMul(x, x)));
    return selectOddBranch(x, 0.4, nearZero,
                           b.CreateFMA(tail, gaussian, getFloat(1)));
  }

private:
  Value *getFloat(double value) { return ConstantFP::get(type, value); }
  Value *getInt(uint32_t value) { return ConstantInt::get(intType, value); }
  Value *createScale(Value *x, double factor) {
    return b.CreateFMul(x, getFloat(factor));
  }
  Value *isLessThan(Value *x, double bound) {
    return b.CreateFCmpOLT(x, getFloat(bound));
  }
  Value *abs(Value *x) { return b.CreateUnaryIntrinsic(Intrinsic::fabs, x); }
  Value *round(Value *x) {
    return b.CreateUnaryIntrinsic(Intrinsic::roundeven, x);
  }

  /// Returns `nearZero` if |x| < `bound`, else `magnitude` with the sign of
  /// `x`.
  Value *selectOddBranch(Value *x, double bound, Value *nearZero,
                         Value *magnitude) {
    Value *isNear = isLessThan(abs(x), bound);
    return b.CreateSelect(isNear, nearZero, b.CreateCopySign(magnitude, x));
  }

  /// Uses Horner's method. `coefficients[i]` multiplies x^i.
  Value *emitPolynomial(Value *x, ArrayRef<double> coefficients) {
    Value *sum = getFloat(coefficients.back());
    for (double coefficient : reverse(coefficients.drop_back()))
      sum = b.CreateFMA(sum, x, getFloat(coefficient));
    return sum;
  }
  Value *emitOddPolynomial(Value *x, ArrayRef<double> coefficients) {
    return b.CreateFMul(x, emitPolynomial(b.CreateFMul(x, x), coefficients));
  }

  Value *reciprocal(Value *x) {
    return onGpu ? emitPtxInstruction("rcp.approx.ftz.f32", x)
                 : b.CreateFDiv(getFloat(1), x);
  }

  Value *emitPtxInstruction(StringRef instruction, Value *x) {
    auto *function = InlineAsm::get(
        FunctionType::get(b.getFloatTy(), b.getFloatTy(), /*isVarArg=*/false),
        (instruction + " $0, $1;").str(), "=f,f", /*hasSideEffects=*/false);
    auto emitScalarCall = [&](Value *scalar) {
      CallInst *asmCall = b.CreateCall(function, scalar);
      asmCall->setDoesNotAccessMemory();
      return asmCall;
    };
    auto *vector = dyn_cast<FixedVectorType>(type);
    if (!vector)
      return emitScalarCall(x);
    Value *result = PoisonValue::get(type);
    for (uint64_t lane = 0; lane < vector->getNumElements(); ++lane)
      result = b.CreateInsertElement(
          result, emitScalarCall(b.CreateExtractElement(x, lane)), lane);
    return result;
  }

  IRBuilder<> &b;
  bool onGpu;
  Type *type, *intType;
};

} // namespace

Value *emitTranscendental(IRBuilder<> &builder, bool onGpu, Function function,
                          Value *x) {
  TranscendentalEmitter emitter(builder, onGpu, x->getType());
  switch (function) {
  case Function::Exp:
    return emitter.exp(x);
  case Function::Log:
    return emitter.log(x);
  case Function::Sin:
  case Function::Cos:
    return emitter.sin(x, function == Function::Cos);
  case Function::Tanh:
    return emitter.tanh(x);
  case Function::Sigmoid:
    return emitter.sigmoid(x);
  case Function::Erf:
    return emitter.erf(x);
  default:
    reportFatalInternalError("exec.map " + stringifyFunction(function) +
                             " has f32 operands; expected integers");
  }
}

} // namespace meshwright
