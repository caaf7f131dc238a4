// Prints the progress of a run to standard output, as text or as JSON lines.

#ifndef MESHWRIGHT_TOOLS_MESHWRIGHT_STEPPRINTER_H
#define MESHWRIGHT_TOOLS_MESHWRIGHT_STEPPRINTER_H

#include "runtime/Train.h"

namespace meshwright::tool {

/// Returns the shortest decimal that round-trips to `value`, or "null" if
/// `value` is not finite.
std::string formatJsonNumber(float value);

/// Returns, for example, "4 CPU ranks".
std::string formatRankCount(const program::Program &program);

/// Throws `SaveError` if standard output cannot be written.
void flushStandardOutput();

/// A `runtime::StepObserver`.
class StepPrinter {
public:
  StepPrinter(const program::Program &program, bool printsJson);

  /// As JSON, prints every step. As text, prints about 20 evenly spaced steps,
  /// and any step that ends a second or more after the previous line.
  void operator()(const runtime::Progress &progress);

  /// Returns, for example, "1.250 ms/step, 6400 samples/s".
  std::string formatThroughput(double stepSeconds) const;

private:
  void printJson(const runtime::Progress &progress) const;

  bool printsJson, isTraining, hasLossScaling, usesFp8;
  /// Dimension 0 of the first non-scalar input.
  int64_t batchSize = 1;
  /// The number of steps between two text lines; 0 before the first step.
  int64_t printInterval = 0;
  Clock::time_point lastPrintTime;
};

} // namespace meshwright::tool

#endif // MESHWRIGHT_TOOLS_MESHWRIGHT_STEPPRINTER_H
