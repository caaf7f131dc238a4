// Selects the packed size of each batch, so that few programs waste few slots.

#ifndef MESHWRIGHT_RUNTIME_PACKINGSELECTOR_H
#define MESHWRIGHT_RUNTIME_PACKINGSELECTOR_H

#include "runtime/Session.h"

namespace meshwright::runtime {

/// A batch runs in the cheapest compiled size that it fits in. A closer size is
/// compiled once the work that it would have saved pays for a compilation.
/// Selections depend only on the batches, so all ranks agree on them.
class PackingSelector {
public:
  /// `description` is the output of `meshwright compile --describe-packing`.
  explicit PackingSelector(std::string_view description);

  /// Returns nullopt if `batch` should run unpacked. Throws an `InputError` if
  /// it is invalid.
  std::optional<program::PackingSize> selectSize(const TensorViews &batch);
  /// Records that the last selection has run. Without this call, a selection
  /// does not affect later ones, so a rejected batch does not either.
  void commitSelection();
  /// Records that a program for `size` is loaded.
  void markUsed(const program::PackingSize &size);

private:
  /// Returns the time of a step, in units of one token.
  double estimateCost(const program::PackingSize &size) const;
  program::PackingSize roundSize(program::PackingSize size,
                                 int64_t stepsPerDoubling) const;

  program::TokenPacking packing;
  /// The least recently used comes first.
  std::vector<program::PackingSize> loadedSizes;
  int64_t loadCount = 0;
  /// The time, in steps, that each size would have saved.
  std::map<program::PackingSize, double> savedSteps;

  struct Selection {
    program::PackingSize size, closestSize;
    double wastedSteps = 0;
  };
  std::optional<Selection> lastSelection;
};

} // namespace meshwright::runtime

#endif // MESHWRIGHT_RUNTIME_PACKINGSELECTOR_H
