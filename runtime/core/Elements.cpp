#include "runtime/core/Elements.h"

#include <algorithm>
#include <functional>

namespace meshwright::runtime {

void convertElements(ElementType sourceType, const std::byte *source,
                     ElementType destinationType, std::byte *destination,
                     int64_t count) {
  if (sourceType == destinationType) {
    std::copy_n(source, count * getElementByteWidth(destinationType),
                destination);
    return;
  }
  dispatchElementType(sourceType, [&]<typename Source>(Source) {
    dispatchElementType(
        destinationType, [&]<typename Destination>(Destination) {
          for (int64_t i = 0; i < count; ++i)
            storeElement(destination, i,
                         static_cast<Destination>(static_cast<float>(
                             loadElement<Source>(source, i))));
        });
  });
}

std::string_view getTypeName(ElementType type) {
  using enum ElementType;
  switch (type) {
  case F32:
    return "F32";
  case BF16:
    return "BF16";
  case F16:
    return "F16";
  case I64:
    return "I64";
  case I32:
    return "I32";
  case Bool:
    return "BOOL";
  case F8E4M3:
    return "F8_E4M3";
  case F8E5M2:
    return "F8_E5M2";
  }
  std::unreachable();
}

int64_t getElementCount(std::span<const int64_t> shape) {
  return std::ranges::fold_left(shape, int64_t{1}, std::multiplies());
}

} // namespace meshwright::runtime
