// Checks a caller's tensors against a program, and writes them to a rank.

#ifndef MESHWRIGHT_RUNTIME_SESSION_TENSORVIEWS_H
#define MESHWRIGHT_RUNTIME_SESSION_TENSORVIEWS_H

#include "runtime/Session.h"
#include "runtime/session/RankSession.h"
#include "runtime/session/TokenPacker.h"

#include <expected>

namespace meshwright::runtime {

/// A batch that is validated once for all ranks of this process.
class CheckedBatch {
public:
  /// Computes a checksum, for comparison across processes, only if
  /// `needsChecksum`.
  CheckedBatch(const program::Program &program, const TensorViews &batch,
               bool needsChecksum);

  uint64_t getChecksum() const { return batchChecksum; }
  /// Throws an `InputError` if the batch does not match the program.
  void throwIfInvalid() const;
  /// Calls `throwIfInvalid`, and then writes the inputs of `executor`.
  void uploadTo(Executor &executor) const;

private:
  /// Owns the packed inputs of a program that has them.
  std::optional<TokenPacker> packer;
  /// The elements of each input, by its index in `Program::tensors`; or the
  /// message of the `InputError`.
  std::expected<std::map<int32_t, Bytes>, std::string> inputs;
  uint64_t batchChecksum = 0;
};

/// Collective. Writes rank 0's values of `weights`, and refreshes the compute
/// weights. A name that the program does not have denotes an unused weight,
/// which must already exist unless `addsUnusedWeights`.
void writeWeights(RankSession &session, const TensorViews &weights,
                  bool addsUnusedWeights);

/// Collective. Replaces all optimizer state with rank 0's `state`.
void writeOptimizerState(RankSession &session, const TensorViews &state,
                         int64_t updateCount);

Bytes getBytes(const TensorView &view);

/// Throws an `InputError` unless `view` has the type and the shape of `tensor`.
void checkTypeAndShape(const program::Tensor &tensor, const TensorView &view);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_SESSION_TENSORVIEWS_H
