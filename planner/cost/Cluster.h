// The hardware parameters of the cost model, and their JSON file format.
// docs/reference/planner.md lists the keys.

#ifndef MESHWRIGHT_PLANNER_COST_CLUSTER_H
#define MESHWRIGHT_PLANNER_COST_CLUSTER_H

#include "passes/Compiler.h"

#include <map>
#include <string>

namespace meshwright::planner {

constexpr double kGiB = 1 << 30;
/// The limit on memory parameters, so that sums of byte counts fit in 64 bits.
constexpr double kMaxGiB = 1e6;

/// Identical hosts with identical GPUs. Rank `r` runs on host
/// `r / gpusPerHost`. The units are bytes, seconds and FLOPs; bandwidths and
/// FLOP rates are those that long-running kernels sustain.
struct Cluster {
  /// Returns examples/clusters/h100x8.json: one host with 8 H100s.
  static Cluster getDefault();
  /// Keys that `source` omits keep their `getDefault` values. Throws
  /// `InputError`.
  static Cluster parse(const Source &source);
  std::string toJson() const;

  int64_t getGpuCount() const { return hostCount * gpusPerHost; }
  /// Large FP8 GEMMs sustain 1.7 to 1.9 times the rate of bf16 on Hopper.
  double getFp8FlopsPerSecond() const { return 1.75 * halfFlopsPerSecond; }
  bool isHopper() const { return computeCapability == 9; }
  /// Records how the value of `parameter` was obtained.
  void setProvenance(double Cluster::*parameter,
                     const std::string &description);

  std::string name;
  program::Device device = program::Device::Cuda;
  int64_t hostCount = 1, gpusPerHost = 1;

  /// Device memory per GPU.
  double memoryBytes = 0;
  /// Device memory that the CUDA context and libraries allocate.
  double driverBytes = 0;
  /// Device memory that NCCL allocates per process group.
  double communicatorBytes = 0;

  double computeCapability = 0;
  double smCount = 1, memoryBandwidth = 1, cacheBytes = 0;
  /// The delay between the end of a launch and the start of a dependent launch.
  double launchLatency = 0;
  double halfFlopsPerSecond = 1, tf32FlopsPerSecond = 1, f32FlopsPerSecond = 1,
         attentionFlopsPerSecond = 1;
  /// For offload: copies between device and host, and host memory accesses.
  double hostCopyBandwidth = 1, hostMemoryBandwidth = 1;

  /// Intra-host communication, per GPU and direction.
  double linkBandwidth = 1, linkLatency = 0;
  /// Inter-host communication, per GPU and direction.
  double networkBandwidth = 1, networkLatency = 0;

  /// The file's "sources" object: how each parameter was obtained, by JSON key.
  std::map<std::string, std::string> provenance;
};

} // namespace meshwright::planner

#endif // MESHWRIGHT_PLANNER_COST_CLUSTER_H
