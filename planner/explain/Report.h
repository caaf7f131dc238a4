// Builds the JSON report that `explain --json` prints. The text and HTML
// formats are rendered from it. docs/reference/planner.md lists its keys.

#ifndef MESHWRIGHT_PLANNER_EXPLAIN_REPORT_H
#define MESHWRIGHT_PLANNER_EXPLAIN_REPORT_H

#include "planner/Json.h"
#include "planner/Lower.h"
#include "planner/cost/Simulate.h"

#include "llvm/ADT/DenseMap.h"

namespace meshwright::planner {

/// Observes the passes to record each tensor's placements and the annotations
/// that caused them.
class TensorReport {
public:
  /// The observers refer to this object, and fill in the arrays below.
  std::vector<PassObserver> createObservers();

  Json meshes = Json::array(), tensors = Json::array(),
       allGathers = Json::array(), fp8Layers = Json::array(),
       experts = Json::array();

private:
  struct Annotation {
    mlir::Value value;
    mlir::Location location;
    std::string description;
    /// The mesh axes on which the annotation is sharded or partial.
    std::vector<int> axes;
  };

  void recordAnnotations(mlir::ModuleOp module);
  void recordFp8Layers(mlir::ModuleOp module);
  void recordLayouts(mlir::ModuleOp module);
  void recordAllGathers(mlir::ModuleOp module);

  std::vector<Annotation> annotations;
  llvm::DenseMap<mlir::Value, std::string> valueNames;
};

/// A phase name, such as "backward", indexed by fragment and then by launch.
using LaunchPhases = std::vector<std::vector<llvm::StringRef>>;

/// The simulation result for one `RankProgram`.
struct RankTimeline {
  const program::Program &program;
  const program::RankProgram &rankProgram;
  const std::vector<TimedLaunch> &launches;
  double stepSeconds;

  LaunchPhases getLaunchPhases() const;
};

/// Returns the rows of "experts" for a `module` whose layouts are complete.
Json describeExperts(mlir::ModuleOp module);
/// Returns the rows of "collectives": one per communication launch.
Json describeCollectives(const RankTimeline &timeline);
/// Returns "timeline": the compute intervals, then the communication intervals.
Json describeTimeline(const RankTimeline &timeline);
/// Returns "memory": arena usage by buffer kind, at its peak and at evenly
/// spaced times during the step.
Json describeMemory(const RankTimeline &timeline,
                    llvm::ArrayRef<ArenaBuffer> buffers);

/// Compiles and simulates `request`. Throws `InputError`.
Json buildReport(const CompileRequest &request, const Cluster &cluster);

/// Renders `report` for a terminal. Its rows must have a "count", which
/// `explainStrategy` adds when it merges layers.
std::string formatTextReport(const Json &report);

inline double toMilliseconds(double seconds) {
  return roundToSignificantDigits(seconds * 1e3, 6);
}

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_EXPLAIN_REPORT_H
