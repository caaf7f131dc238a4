// Shared code of the libFuzzer targets. test_fuzz.py seeds and runs them.

#ifndef MESHWRIGHT_TEST_ROBUSTNESS_FUZZER_H
#define MESHWRIGHT_TEST_ROBUSTNESS_FUZZER_H

#include "support/Error.h"

#include <cstdint>
#include <cstdlib>
#include <map>
#include <string_view>

namespace meshwright::test {

using Readers = std::map<std::string_view, void (*)(std::string_view)>;

/// Passes the input to the reader that the environment variable READER names.
/// Any exception other than `InputError` terminates the process, which
/// libFuzzer reports.
inline int runReader(const Readers &readers, const uint8_t *data, size_t size) {
  const char *name = std::getenv("READER");
  try {
    readers.at(name ? name : "")({reinterpret_cast<const char *>(data), size});
  } catch (const InputError &) {
    return 0;
  }
  return 0;
}

} // namespace meshwright::test

#endif // MESHWRIGHT_TEST_ROBUSTNESS_FUZZER_H
