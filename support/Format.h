// Throws errors whose messages are built with `std::format`.

#ifndef MESHWRIGHT_SUPPORT_FORMAT_H
#define MESHWRIGHT_SUPPORT_FORMAT_H

#include "support/Error.h"

#include <format>
#include <string_view>

namespace meshwright {

/// The location of an error that is not associated with a file.
constexpr std::string_view kNoLocation = "meshwright";

/// Throws an `InputError` with the text "<location>: error: <message>", where
/// the message is `std::format(format, arguments...)`.
template <typename... Arguments>
[[noreturn]] void throwInputError(std::string_view location,
                                  std::format_string<Arguments...> format,
                                  Arguments &&...arguments) {
  throw InputError(std::format(
      "{}: error: {}", location,
      std::vformat(format.get(), std::make_format_args(arguments...))));
}

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_FORMAT_H
