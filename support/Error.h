// The exception types, and the process exit status that each one maps to.

#ifndef MESHWRIGHT_SUPPORT_ERROR_H
#define MESHWRIGHT_SUPPORT_ERROR_H

#include <stdexcept>

namespace meshwright {

/// Invalid input or usage; exit status 2. `what()` is the complete diagnostic,
/// including the location: "data.safetensors: error: ...".
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A run-time failure with valid input; exit status 1.
struct RunError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A step had a non-finite loss or gradient. Its update was not applied, and
/// the session remains usable.
struct NonFiniteError : RunError {
  using RunError::RunError;
};

/// An output, such as a checkpoint, could not be written. The previous file is
/// intact, and the session remains usable.
struct SaveError : RunError {
  using RunError::RunError;
};

} // namespace meshwright

#endif // MESHWRIGHT_SUPPORT_ERROR_H
