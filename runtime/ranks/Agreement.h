// Propagates an error on some ranks to all ranks, so that every rank throws the
// same exception and the ranks stay synchronized.

#ifndef MESHWRIGHT_RUNTIME_RANKS_AGREEMENT_H
#define MESHWRIGHT_RUNTIME_RANKS_AGREEMENT_H

#include "runtime/ranks/Transport.h"

#include <exception>
#include <functional>

namespace meshwright::runtime {

/// The result of a rank-local operation: success, an `InputError` or a
/// `SaveError`.
class LocalStatus {
public:
  enum class Kind : uint8_t { Success, Input, Save };

  /// Calls `function`, which must not communicate. Other exceptions propagate.
  explicit LocalStatus(const std::function<void()> &function);

  Kind getKind() const { return kind; }
  /// Collective. `kinds` holds every rank's `getKind()`. Throws the error of
  /// the lowest rank that failed, if any.
  void throwFirstError(Transport &transport, std::span<const Kind> kinds) const;

private:
  Kind kind = Kind::Success;
  std::string message;
};

/// Collective. Calls `function`, which must not communicate. If it throws an
/// `InputError` or a `SaveError` on any rank, all ranks throw that error.
void runOnAllRanks(Transport &transport, std::string_view operation,
                   const std::function<void()> &function);

/// Returns the first rank whose element of `values` differs from rank 0's.
std::optional<int> findMismatchedRank(const auto &values, auto projection) {
  for (int rank = 1; rank < std::ssize(values); ++rank)
    if (std::invoke(projection, values[rank]) !=
        std::invoke(projection, values[0]))
      return rank;
  return std::nullopt;
}

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_AGREEMENT_H
