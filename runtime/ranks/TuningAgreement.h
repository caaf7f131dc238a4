// Makes ranks that tuned the same problem use the same algorithm.

#ifndef MESHWRIGHT_RUNTIME_RANKS_TUNINGAGREEMENT_H
#define MESHWRIGHT_RUNTIME_RANKS_TUNINGAGREEMENT_H

#include "runtime/ranks/Transport.h"

namespace meshwright::runtime {

struct TuningResult {
  /// Together these identify a tuning problem: the same key may have a
  /// different candidate list on another GPU model.
  uint64_t keyChecksum, candidateCount;
  uint64_t selectedIndex;
};

/// Collective; ranks may have different problems, or none. Sets each
/// `selectedIndex` to that of the lowest rank with the same problem, since
/// replicas that summed in different orders would diverge.
void agreeOnTuningResults(std::span<TuningResult> results,
                          Transport &transport);

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_RANKS_TUNINGAGREEMENT_H
