#include "passes/codegen/ScalarOpEmitter.h"

#include "passes/codegen/Fp8Conversions.h"
#include "passes/codegen/Transcendentals.h"

#include "llvm/Analysis/VectorUtils.h"

using namespace llvm;
using meshwright::exec::Combiner;

namespace meshwright {

using exec::Function;

unsigned ScalarOpEmitter::getLaneCount(Value *x) {
  auto *vector = dyn_cast<FixedVectorType>(x->getType());
  return vector ? vector->getNumElements() : 1;
}

Value *ScalarOpEmitter::createSplat(Value *x, unsigned laneCount) {
  return getLaneCount(x) == laneCount ? x : b.CreateVectorSplat(laneCount, x);
}

Type *ScalarOpEmitter::getValueType(mlir::Type type) const {
  return type.isF32() ? b.getFloatTy()
                      : b.getIntNTy(type.getIntOrFloatBitWidth());
}

Value *ScalarOpEmitter::getConstant(mlir::Type type, mlir::Attribute value) {
  if (auto integer = dyn_cast<mlir::IntegerAttr>(value))
    return ConstantInt::get(getValueType(type), integer.getInt(),
                            !type.isInteger(1));
  APFloat floatValue = cast<mlir::FloatAttr>(value).getValue();
  bool losesInfo = false;
  floatValue.convert(cast<mlir::FloatType>(type).getFloatSemantics(),
                     APFloat::rmNearestTiesToEven, &losesInfo);
  return type.isF32()
             ? ConstantFP::get(b.getContext(), floatValue)
             : static_cast<Value *>(b.getInt(floatValue.bitcastToAPInt()));
}

Value *ScalarOpEmitter::emitConversion(Value *x, mlir::Type from,
                                       mlir::Type to) {
  if (exec::isFp8(from))
    return emitWidenFp8(b, onGpu, x, cast<mlir::FloatType>(from));
  if (exec::isFp8(to))
    return emitRoundToFp8(b, onGpu, x, cast<mlir::FloatType>(to));
  auto getTypeWithElement = [&](Type *element) {
    return x->getType()->getWithNewType(element);
  };
  Type *result = getTypeWithElement(getValueType(to)),
       *words = getTypeWithElement(b.getInt32Ty());
  if (from.isBF16() && onGpu && getLaneCount(x) % 2 == 0) {
    // Widens each packed pair with one shift and one mask. LLVM would first
    // shift the upper element down, which costs an extra instruction.
    unsigned pairCount = getLaneCount(x) / 2;
    Value *packed =
        b.CreateBitCast(x, FixedVectorType::get(b.getInt32Ty(), pairCount));
    Value *lower = b.CreateShl(packed, 16),
          *upper = b.CreateAnd(packed, 0xffff0000);
    return b.CreateBitCast(
        b.CreateShuffleVector(lower, upper, createInterleaveMask(pairCount, 2)),
        result);
  }
  if (from.isBF16())
    return b.CreateBitCast(b.CreateShl(b.CreateZExt(x, words), 16), result);
  if (from.isF16())
    return b.CreateFPExt(b.CreateBitCast(x, getTypeWithElement(b.getHalfTy())),
                         result);
  if (to.isF16() || (to.isBF16() && onGpu))
    return b.CreateBitCast(
        b.CreateFPTrunc(x, getTypeWithElement(to.isF16() ? b.getHalfTy()
                                                         : b.getBFloatTy())),
        result);
  if (to.isBF16()) {
    // Rounds to nearest, ties to even. NaN is handled separately, because the
    // addition could carry out of its mantissa.
    Value *bits = b.CreateBitCast(x, words);
    Value *roundingBias = b.CreateAdd(b.CreateAnd(b.CreateLShr(bits, 16), 1),
                                      ConstantInt::get(words, 0x7fff));
    Value *rounded = b.CreateLShr(b.CreateAdd(bits, roundingBias), 16);
    return b.CreateTrunc(b.CreateSelect(b.CreateFCmpUNO(x, x),
                                        ConstantInt::get(words, 0x7fc0),
                                        rounded),
                         result);
  }
  Constant *zero = Constant::getNullValue(x->getType());
  if (to.isInteger(1))
    return from.isF32() ? b.CreateFCmpUNE(x, zero) : b.CreateICmpNE(x, zero);
  if (from.isF32())
    return b.CreateIntrinsic(result, Intrinsic::fptosi_sat, {x});
  bool isSigned = !from.isInteger(1);
  if (to.isF32())
    return isSigned ? b.CreateSIToFP(x, result) : b.CreateUIToFP(x, result);
  return b.CreateIntCast(x, result, isSigned);
}

Value *ScalarOpEmitter::emitIntegerFunction(Function function,
                                            ArrayRef<Value *> x) {
  bool isBool = x[0]->getType()->isIntOrIntVectorTy(1);
  switch (function) {
  case Function::Add:
    return b.CreateAdd(x[0], x[1]);
  case Function::Subtract:
    return b.CreateSub(x[0], x[1]);
  case Function::Multiply:
    return b.CreateMul(x[0], x[1]);
  case Function::Divide:
    return b.CreateSDiv(x[0], x[1]);
  case Function::Remainder:
    return b.CreateSRem(x[0], x[1]);
  case Function::Negate:
    return b.CreateNeg(x[0]);
  case Function::Abs:
    return b.CreateBinaryIntrinsic(Intrinsic::abs, x[0], b.getFalse());
  case Function::Max:
    return b.CreateBinaryIntrinsic(Intrinsic::smax, x[0], x[1]);
  case Function::Min:
    return b.CreateBinaryIntrinsic(Intrinsic::smin, x[0], x[1]);
  case Function::Equal:
    return b.CreateICmpEQ(x[0], x[1]);
  case Function::Less:
    return isBool ? b.CreateICmpULT(x[0], x[1]) : b.CreateICmpSLT(x[0], x[1]);
  case Function::LessEqual:
    return isBool ? b.CreateICmpULE(x[0], x[1]) : b.CreateICmpSLE(x[0], x[1]);
  case Function::And:
    return b.CreateAnd(x[0], x[1]);
  case Function::Or:
    return b.CreateOr(x[0], x[1]);
  case Function::Not:
    return b.CreateNot(x[0]);
  default:
    reportFatalInternalError("exec.map " + stringifyFunction(function) +
                             " has integer operands; expected f32");
  }
}

Value *ScalarOpEmitter::emitFloatFunction(Function function,
                                          ArrayRef<Value *> x) {
  switch (function) {
  case Function::Add:
    return b.CreateFAdd(x[0], x[1]);
  case Function::Subtract:
    return b.CreateFSub(x[0], x[1]);
  case Function::Multiply:
    return b.CreateFMul(x[0], x[1]);
  case Function::Divide:
    return b.CreateFDiv(x[0], x[1]);
  case Function::Fma:
    return b.CreateFMA(x[0], x[1], x[2]);
  case Function::Negate:
    return b.CreateFNeg(x[0]);
  case Function::Abs:
    return b.CreateUnaryIntrinsic(Intrinsic::fabs, x[0]);
  case Function::FloorPowerOfTwo: {
    constexpr uint64_t kExponentMask = 0x7f800000;
    Value *bits =
        b.CreateBitCast(x[0], x[0]->getType()->getWithNewType(b.getInt32Ty()));
    return b.CreateBitCast(b.CreateAnd(bits, kExponentMask), x[0]->getType());
  }
  case Function::Sqrt:
    return b.CreateUnaryIntrinsic(Intrinsic::sqrt, x[0]);
  case Function::Max:
  case Function::Min: {
    // Max and Min propagate NaN, which no single x86 instruction does.
    bool isMax = function == Function::Max;
    if (onGpu)
      return isMax ? b.CreateMaximum(x[0], x[1]) : b.CreateMinimum(x[0], x[1]);
    Value *isFirstSelected =
        isMax ? b.CreateFCmpOGT(x[0], x[1]) : b.CreateFCmpOLT(x[0], x[1]);
    return b.CreateSelect(b.CreateFCmpUNO(x[0], x[0]), x[0],
                          b.CreateSelect(isFirstSelected, x[0], x[1]));
  }
  case Function::Equal:
    return b.CreateFCmpOEQ(x[0], x[1]);
  case Function::Less:
    return b.CreateFCmpOLT(x[0], x[1]);
  case Function::LessEqual:
    return b.CreateFCmpOLE(x[0], x[1]);
  default:
    return emitTranscendental(b, onGpu, function, x[0]);
  }
}

Value *ScalarOpEmitter::emitFunction(Function function,
                                     ArrayRef<Value *> operands) {
  unsigned laneCount = *max_element(map_range(operands, getLaneCount));
  auto x = map_to_vector(operands, [&](Value *operand) {
    return createSplat(operand, laneCount);
  });
  if (function == Function::Select)
    return b.CreateSelect(x[0], x[1], x[2]);
  if (function == Function::Random16 || function == Function::Random24)
    return emitRandomBits(function, x[0], x[1], x[2]);
  return x[0]->getType()->isFPOrFPVectorTy() ? emitFloatFunction(function, x)
                                             : emitIntegerFunction(function, x);
}

//===----------------------------------------------------------------------===//
// Reductions
//===----------------------------------------------------------------------===//

Value *ScalarOpEmitter::emitCombine(Combiner combiner, Value *x, Value *y) {
  switch (combiner) {
  case Combiner::Sum:
    return emitFunction(Function::Add, {x, y});
  case Combiner::Max:
    return emitFunction(Function::Max, {x, y});
  case Combiner::Min:
    return emitFunction(Function::Min, {x, y});
  }
  std::unreachable();
}

Constant *ScalarOpEmitter::getIdentity(Combiner combiner, Type *type) {
  if (combiner == Combiner::Sum)
    return Constant::getNullValue(type);
  bool isMax = combiner == Combiner::Max;
  if (type->isFPOrFPVectorTy())
    return ConstantFP::getInfinity(type, isMax);
  unsigned bits = type->getScalarSizeInBits();
  return ConstantInt::get(type, isMax ? APInt::getSignedMinValue(bits)
                                      : APInt::getSignedMaxValue(bits));
}

Value *ScalarOpEmitter::reduceLanes(Combiner combiner, Value *vector) {
  if (!vector->getType()->isVectorTy())
    return vector;
  Value *padding = getIdentity(combiner, vector->getType());
  for (unsigned laneCount = getLaneCount(vector); laneCount > 1;
       laneCount = getLaneCount(vector)) {
    unsigned half = PowerOf2Ceil(laneCount) / 2;
    auto extractHalf = [&](unsigned start) {
      return b.CreateShuffleVector(vector, padding,
                                   to_vector(seq<int>(start, start + half)));
    };
    Value *low = extractHalf(0), *high = extractHalf(half);
    vector = emitCombine(combiner, low, high);
    padding = getIdentity(combiner, vector->getType());
  }
  return b.CreateExtractElement(vector, uint64_t{0});
}

//===----------------------------------------------------------------------===//
// Random numbers
//===----------------------------------------------------------------------===//

/// Philox4x32-10, of Salmon et al., "Parallel Random Numbers: As Easy as 1, 2,
/// 3".
std::array<Value *, 4> ScalarOpEmitter::emitPhilox(Value *counter, Value *step,
                                                   Value *key) {
  Type *i64Type = counter->getType(),
       *word = i64Type->getWithNewType(b.getInt32Ty());
  auto splitWords = [&](Value *x) {
    return std::pair(b.CreateTrunc(x, word),
                     b.CreateTrunc(b.CreateLShr(x, 32), word));
  };
  auto multiplyWide = [&](Value *x, uint64_t factor) {
    return splitWords(b.CreateMul(b.CreateZExt(x, i64Type),
                                  ConstantInt::get(i64Type, factor)));
  };
  std::array<Value *, 4> state;
  std::tie(state[0], state[1]) = splitWords(counter);
  std::tie(state[2], state[3]) = splitWords(step);
  auto [key0, key1] = splitWords(key);
  for (int round = 0; round < 10; ++round) {
    auto [low0, high0] = multiplyWide(state[0], 0xD2511F53);
    auto [low1, high1] = multiplyWide(state[2], 0xCD9E8D57);
    Value *word0 = b.CreateXor(b.CreateXor(high1, state[1]), key0);
    Value *word2 = b.CreateXor(b.CreateXor(high0, state[3]), key1);
    state = {word0, low1, word2, low0};
    key0 = b.CreateAdd(key0, ConstantInt::get(word, 0x9E3779B9));
    key1 = b.CreateAdd(key1, ConstantInt::get(word, 0xBB67AE85));
  }
  return state;
}

// One Philox counter yields 16 bits for each of eight indices, or 24 bits for
// each of four.

Value *ScalarOpEmitter::emitRandomBits(Function bits, Value *index, Value *step,
                                       Value *key) {
  bool is16Bit = bits == Function::Random16;
  std::array<Value *, 4> words =
      emitPhilox(b.CreateLShr(index, is16Bit ? 3 : 2), step, key);
  Value *low = b.CreateTrunc(index, words[0]->getType());
  auto selectByBit = [&](unsigned bit, Value *unset, Value *set) {
    return b.CreateSelect(b.CreateIsNull(b.CreateAnd(low, 1U << bit)), unset,
                          set);
  };
  Value *lower = selectByBit(is16Bit, words[0], words[1]);
  Value *upper = selectByBit(is16Bit, words[2], words[3]);
  Value *word = selectByBit(is16Bit + 1, lower, upper);
  if (!is16Bit)
    return b.CreateLShr(word, 8);
  Value *lowHalf = b.CreateAnd(word, 0xffff);
  return selectByBit(0, lowHalf, b.CreateLShr(word, 16));
}

Value *ScalarOpEmitter::emitVectorRandomBits(Function bits, Value *firstIndex,
                                             unsigned laneCount, Value *step,
                                             Value *key) {
  bool is16Bit = bits == Function::Random16;
  Value *counter = b.CreateLShr(firstIndex, is16Bit ? 3 : 2);
  unsigned count = is16Bit ? laneCount / 2 : laneCount;
  Value *words = PoisonValue::get(FixedVectorType::get(b.getInt32Ty(), count));
  for (unsigned start = 0; start < count; start += 4)
    for (auto [index, word] : enumerate(emitPhilox(
             b.CreateAdd(counter, b.getInt64(start / 4)), step, key)))
      words = b.CreateInsertElement(words, word, start + index);
  if (!is16Bit)
    return b.CreateLShr(words, 8);
  return b.CreateZExt(
      b.CreateBitCast(words, FixedVectorType::get(b.getInt16Ty(), laneCount)),
      FixedVectorType::get(b.getInt32Ty(), laneCount));
}

} // namespace meshwright
