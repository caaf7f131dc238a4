// Wraps an unsigned LLVM integer, so that C++ operators emit index arithmetic.

#ifndef MESHWRIGHT_PASSES_CODEGEN_NVPTX_INDEX_H
#define MESHWRIGHT_PASSES_CODEGEN_NVPTX_INDEX_H

#include "llvm/IR/IRBuilder.h"

namespace meshwright {

struct Index {
  llvm::IRBuilder<> &b;
  llvm::Value *value;

  operator llvm::Value *() const { return value; }
  Index getConstant(int64_t x) const {
    return {b, llvm::ConstantInt::get(value->getType(), x)};
  }
  Index operator+(Index x) const { return {b, b.CreateNUWAdd(value, x)}; }
  Index operator-(Index x) const { return {b, b.CreateSub(value, x)}; }
  Index operator*(Index x) const { return {b, b.CreateNUWMul(value, x)}; }
  Index operator/(Index x) const { return {b, b.CreateUDiv(value, x)}; }
  Index operator%(Index x) const { return {b, b.CreateURem(value, x)}; }
  llvm::Value *operator<(Index x) const { return b.CreateICmpULT(value, x); }
  Index operator+(int64_t x) const { return *this + getConstant(x); }
  Index operator-(int64_t x) const { return *this - getConstant(x); }
  Index operator*(int64_t x) const { return *this * getConstant(x); }
  Index operator/(int64_t x) const { return *this / getConstant(x); }
  Index operator%(int64_t x) const { return *this % getConstant(x); }
  llvm::Value *operator<(int64_t x) const { return *this < getConstant(x); }
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_CODEGEN_NVPTX_INDEX_H
