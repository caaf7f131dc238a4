// The element types of arrays in files, a superset of `ElementType`.

#ifndef MESHWRIGHT_RUNTIME_IO_STOREDTYPE_H
#define MESHWRIGHT_RUNTIME_IO_STOREDTYPE_H

#include "runtime/core/Elements.h"

namespace meshwright::runtime {

class StoredType {
public:
  StoredType(ElementType type = ElementType::F32)
      : StoredType(findByName(getTypeName(type)).value()) {}

  /// Returns the type with the safetensors name `name`, such as "U16".
  static std::optional<StoredType> findByName(std::string_view name);
  /// Returns the type with the NumPy code `code`, without the byte order, such
  /// as "u2".
  static std::optional<StoredType> findByNumpyCode(std::string_view code);

  std::string_view getName() const;
  int64_t getByteWidth() const;
  /// Returns the equivalent `ElementType`, or else the closest one. Returns
  /// nullopt for a type that cannot be converted.
  std::optional<ElementType> getClosestElementType() const;

  /// Floats convert to floats, and integers and booleans to integers.
  bool isConvertibleTo(ElementType type) const;
  /// Requires `isConvertibleTo(type)`. Returns false if an integer is outside
  /// the range of `type`.
  [[nodiscard]] bool convertTo(const std::byte *source, ElementType type,
                               std::byte *destination, int64_t count) const;

  bool operator==(const StoredType &) const = default;

  struct Traits;

private:
  explicit StoredType(const Traits *traits) : traits(traits) {}

  const Traits *traits;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_STOREDTYPE_H
