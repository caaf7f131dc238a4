// Loads, stores and converts tensor elements on the host.

#ifndef MESHWRIGHT_RUNTIME_CORE_ELEMENTS_H
#define MESHWRIGHT_RUNTIME_CORE_ELEMENTS_H

#include "program/Program.h"

#include <bit>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>

namespace meshwright::runtime {

using program::ElementType;

struct BFloat16 {
  BFloat16() = default;
  /// Rounds to nearest, ties to even.
  explicit BFloat16(float value) {
    auto floatBits = std::bit_cast<uint32_t>(value);
    bool isNan = (floatBits & 0x7fffffff) > 0x7f800000;
    bits =
        isNan ? 0x7fc0 : (floatBits + 0x7fff + ((floatBits >> 16) & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};

/// Returns false for the FP8 types, whose bytes the host only copies.
constexpr bool isFloatType(ElementType type) {
  using enum ElementType;
  switch (type) {
  case F32:
  case BF16:
  case F16:
    return true;
  case I64:
  case I32:
  case Bool:
  case F8E4M3:
  case F8E5M2:
    return false;
  }
  std::unreachable();
}

/// Returns whether `type` is an integer type that can index a tensor.
constexpr bool isIndexType(ElementType type) {
  using enum ElementType;
  switch (type) {
  case I64:
  case I32:
    return true;
  case F32:
  case BF16:
  case F16:
  case Bool:
  case F8E4M3:
  case F8E5M2:
    return false;
  }
  std::unreachable();
}

/// Calls `function` with a zero of the C++ type that represents `type`.
decltype(auto) dispatchElementType(ElementType type, auto &&function) {
  switch (type) {
  case ElementType::F32:
    return function(float{});
  case ElementType::BF16:
    return function(BFloat16{});
  case ElementType::F16:
    return function(_Float16{});
  case ElementType::I64:
    return function(int64_t{});
  case ElementType::I32:
    return function(int32_t{});
  case ElementType::Bool:
  case ElementType::F8E4M3:
  case ElementType::F8E5M2:
    return function(uint8_t{});
  }
  std::unreachable();
}

/// Returns element `index` of `array`, which may be unaligned, as in a file.
template <typename T>
T loadElement(const std::byte *array, int64_t index = 0) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void storeElement(std::byte *array, int64_t index, T value) {
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
}

/// Converts `count` elements. Conversion between different types goes through
/// f32.
void convertElements(ElementType sourceType, const std::byte *source,
                     ElementType destinationType, std::byte *destination,
                     int64_t count);

/// Returns the safetensors name of `type`, such as "F32" or "BOOL".
std::string_view getTypeName(ElementType type);

int64_t getElementCount(std::span<const int64_t> shape);

inline int64_t getSizeInBytes(const program::Tensor &tensor) {
  return getElementCount(tensor.shape) * getElementByteWidth(tensor.type);
}

/// The SplitMix64 output function, a bijective 64-bit hash.
constexpr uint64_t splitMix64(uint64_t state) {
  state += 0x9e3779b97f4a7c15;
  state = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
  state = (state ^ (state >> 27)) * 0x94d049bb133111eb;
  return state ^ (state >> 31);
}

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_CORE_ELEMENTS_H
