// Parses untrusted JSON. This header is slow to compile; include it only from
// source files.

#ifndef MESHWRIGHT_RUNTIME_IO_JSON_H
#define MESHWRIGHT_RUNTIME_IO_JSON_H

#include "support/Format.h"

#include <nlohmann/json.hpp>

namespace meshwright::runtime {

using Json = nlohmann::json;

/// Parses `document` and returns `convert(json)`. Throws an `InputError` at
/// `location` on a syntax error, or if `convert` accesses a missing key or a
/// value of the wrong type.
auto parseJson(std::string_view document, std::string_view location,
               std::string_view description, auto &&convert) {
  constexpr size_t kMaxBytes = size_t{1} << 30;
  if (document.size() > kMaxBytes)
    throwInputError(location, "{} has {} bytes; expected at most 1 GiB",
                    description, document.size());
  try {
    return convert(Json::parse(document));
  } catch (const Json::exception &error) {
    // Omit the leading tag, such as "[json.exception.type_error.302] ".
    std::string_view detail = error.what();
    throwInputError(location, "{} is corrupt:{}", description,
                    detail.substr(detail.find(']') + 1, 200));
  }
}

/// Unlike `get<int64_t>`, rejects fractions and negative numbers.
inline int64_t readNonNegativeInteger(const Json &value) {
  return static_cast<int64_t>(std::min<uint64_t>(
      value.get_ref<const Json::number_unsigned_t &>(), INT64_MAX));
}

inline std::vector<int64_t> readNonNegativeIntegers(const Json &list) {
  std::vector<int64_t> integers;
  for (const Json &value : list.get_ref<const Json::array_t &>())
    integers.push_back(readNonNegativeInteger(value));
  return integers;
}

/// Serializes `value` on one line. Invalid UTF-8 is replaced rather than
/// rejected.
inline std::string serializeJson(const Json &value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_IO_JSON_H
