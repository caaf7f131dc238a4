// Assertions for program validation, internal to this directory. An error names
// the entity, the actual value and the expected value:
//
//   model.mw: error: the compiled program is invalid: matmul launch
//   'nn.linear model.mlir:14:8': the operand count is 5, expected 4 (with bias)
//
// Validation covers millions of launches, so a check that passes must not
// format or allocate: pass values as format arguments, never as built strings.

#ifndef MESHWRIGHT_PROGRAM_VALIDATIONCONTEXT_H
#define MESHWRIGHT_PROGRAM_VALIDATIONCONTEXT_H

#include "program/Limits.h"
#include "support/Format.h"

#include <cstdint>
#include <format>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace meshwright::program {

/// Identifies the entity being validated, and throws errors that name it.
struct ValidationContext {
  /// The file that contains the program.
  std::string_view location;
  /// For example "tensor" and "h.0.up.weight". Both are empty for errors that
  /// concern no named entity.
  std::string_view entityKind = {}, entityName = {};

  ValidationContext withEntity(std::string_view kind,
                               std::string_view name) const {
    return {location, kind, name};
  }

  template <typename... Arguments>
  [[noreturn, gnu::cold, gnu::noinline]] void
  throwError(std::format_string<const Arguments &...> format,
             const Arguments &...arguments) const {
    std::string entity = entityKind.empty()
                             ? ""
                             : std::format("{} '{}': ", entityKind, entityName);
    throwInputError(location, "the compiled program is invalid: {}{}", entity,
                    std::format(format, arguments...));
  }

  template <typename... Arguments>
  void require(bool condition, std::format_string<const Arguments &...> format,
               const Arguments &...arguments) const {
    if (!condition)
      throwError(format, arguments...);
  }

  /// Requires `min <= value <= max`. `nameFormat` and `nameArguments` describe
  /// `value` in the error message.
  template <typename... Arguments>
  void requireInRange(int64_t value, int64_t min, int64_t max,
                      std::format_string<const Arguments &...> nameFormat,
                      const Arguments &...nameArguments) const {
    if (value < min || value > max)
      throwError("{} is {}, expected {} to {}",
                 std::format(nameFormat, nameArguments...), value, min, max);
  }

  /// Requires `index`, which errors call `name`, to be an index of `container`.
  void requireIndex(int64_t index, const auto &container,
                    std::string_view name) const {
    require(index >= 0 && index < std::ssize(container),
            "{} is {}, expected at least 0 and less than {}", name, index,
            container.size());
  }

  /// Returns the product of `extents`, which errors call `name`. Throws if
  /// `computeCheckedProduct` fails.
  int64_t requireProduct(std::span<const int64_t> extents,
                         std::string_view name) const {
    std::optional<int64_t> product = computeCheckedProduct(extents);
    if (!product)
      throwError("{} are {}, expected non-negative values whose product is at "
                 "most {}",
                 name, extents, kMaxSize);
    return *product;
  }
};

} // namespace meshwright::program

#endif // MESHWRIGHT_PROGRAM_VALIDATIONCONTEXT_H
