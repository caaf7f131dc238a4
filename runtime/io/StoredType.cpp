#include "runtime/io/StoredType.h"

#include <algorithm>
#include <utility>

namespace meshwright::runtime {

struct StoredType::Traits {
  std::string_view name, numpyCode;
  int64_t byteWidth;
  std::optional<ElementType> closestType;
  bool (*convert)(const std::byte *, ElementType, std::byte *, int64_t);
};

namespace {

template <typename Stored>
bool convertFrom(const std::byte *source, ElementType type,
                 std::byte *destination, int64_t count) {
  bool isInRange = true;
  dispatchElementType(type, [&]<typename Result>(Result) {
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (std::is_same_v<Stored, bool>) {
        storeElement(destination, i,
                     static_cast<Result>(source[i] != std::byte{}));
      } else if constexpr (std::is_integral_v<Stored> &&
                           std::is_integral_v<Result>) {
        auto value = loadElement<Stored>(source, i);
        isInRange &= std::in_range<Result>(value);
        storeElement(destination, i, static_cast<Result>(value));
      } else if constexpr (!std::is_integral_v<Stored> &&
                           !std::is_integral_v<Result>) {
        storeElement(destination, i,
                     static_cast<Result>(
                         static_cast<float>(loadElement<Stored>(source, i))));
      }
    }
  });
  return isInRange;
}

constexpr auto kTraits = std::to_array<StoredType::Traits>({
    {"F32", "f4", 4, ElementType::F32, convertFrom<float>},
    {"BF16", "", 2, ElementType::BF16, convertFrom<BFloat16>},
    {"F16", "f2", 2, ElementType::F16, convertFrom<_Float16>},
    {"F64", "f8", 8, ElementType::F32, convertFrom<double>},
    {"I64", "i8", 8, ElementType::I64, convertFrom<int64_t>},
    {"I32", "i4", 4, ElementType::I32, convertFrom<int32_t>},
    {"I16", "i2", 2, ElementType::I32, convertFrom<int16_t>},
    {"I8", "i1", 1, ElementType::I32, convertFrom<int8_t>},
    {"U64", "u8", 8, ElementType::I64, convertFrom<uint64_t>},
    {"U32", "u4", 4, ElementType::I64, convertFrom<uint32_t>},
    {"U16", "u2", 2, ElementType::I32, convertFrom<uint16_t>},
    {"U8", "u1", 1, ElementType::I32, convertFrom<uint8_t>},
    {"BOOL", "b1", 1, ElementType::Bool, convertFrom<bool>},
    // These types can be copied but not converted.
    {"C64", "", 8},
    {"F8_E4M3", "", 1},
    {"F8_E5M2", "", 1},
    {"F8_E8M0", "", 1},
});

} // namespace

std::optional<StoredType> StoredType::findByName(std::string_view name) {
  const auto *found = std::ranges::find(kTraits, name, &Traits::name);
  return found == kTraits.end() ? std::nullopt
                                : std::optional(StoredType(found));
}

std::optional<StoredType> StoredType::findByNumpyCode(std::string_view code) {
  const auto *found = std::ranges::find(kTraits, code, &Traits::numpyCode);
  return found == kTraits.end() || code.empty()
             ? std::nullopt
             : std::optional(StoredType(found));
}

std::string_view StoredType::getName() const { return traits->name; }
int64_t StoredType::getByteWidth() const { return traits->byteWidth; }

std::optional<ElementType> StoredType::getClosestElementType() const {
  return traits->closestType;
}

bool StoredType::isConvertibleTo(ElementType type) const {
  std::optional<ElementType> closest = traits->closestType;
  return closest &&
         (closest == type ||
          (isFloatType(*closest) ? isFloatType(type) : isIndexType(type)));
}

bool StoredType::convertTo(const std::byte *source, ElementType type,
                           std::byte *destination, int64_t count) const {
  if (type == ElementType::Bool || getName() != getTypeName(type))
    return traits->convert(source, type, destination, count);
  std::copy_n(source, count * getByteWidth(), destination);
  return true;
}

} // namespace meshwright::runtime
