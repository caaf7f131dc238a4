// The types that the launches and the tensors of a compiled program share.

#ifndef MESHWRIGHT_PROGRAM_TYPES_H
#define MESHWRIGHT_PROGRAM_TYPES_H

#include <cstdint>
#include <vector>

namespace meshwright::program {

enum class Device : uint8_t { Cpu, Cuda };

/// A `Bool` is stored as one byte with the value 0 or 1. Only the operands of
/// launches have the FP8 types; a `Tensor` does not.
enum class ElementType : uint8_t {
  F32,
  BF16,
  F16,
  I64,
  I32,
  Bool,
  F8E4M3,
  F8E5M2
};

constexpr bool isFp8(ElementType type) {
  return type == ElementType::F8E4M3 || type == ElementType::F8E5M2;
}

/// Returns the size in bytes of one element of `type`.
constexpr int64_t getElementByteWidth(ElementType type) {
  switch (type) {
  case ElementType::Bool:
  case ElementType::F8E4M3:
  case ElementType::F8E5M2:
    return 1;
  case ElementType::BF16:
  case ElementType::F16:
    return 2;
  case ElementType::F32:
  case ElementType::I32:
    return 4;
  case ElementType::I64:
    return 8;
  }
  std::unreachable();
}

/// Each rank has one arena per memory space, aligned to 4096 bytes. Only
/// offloading uses the `Host` arena, which is pinned memory in a CUDA program.
enum class MemorySpace : uint8_t { Device, Host };

/// An integer that may differ between the ranks of a `RankProgram`, and between
/// micro-batches. Its value is `constant`, plus an entry of
/// `RankProgram::valueTables[tableIndex]` unless `tableIndex` is negative.
struct RankDependentInt {
  int64_t constant = 0;
  int32_t tableIndex = -1;
};

/// The variable part of a `RankDependentInt`: `byRank[rankIndex] +
/// byMicroBatch[microBatch]`, where `rankIndex` is an index into
/// `RankProgram::ranks`. An empty vector is equivalent to all zeros.
struct RankValueTable {
  std::vector<int64_t> byRank;
  std::vector<int64_t> byMicroBatch;
};

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_TYPES_H
