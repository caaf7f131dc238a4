#include "planner/cost/Cluster.h"

#include "dialects/dist/Mesh.h"
#include "passes/strategy/JsonReader.h"
#include "planner/Json.h"
#include "planner/Resources.h"
#include "support/Format.h"

#include <algorithm>

namespace meshwright::planner {
namespace {

struct ClusterParameter {
  const char *key;
  double Cluster::*member;
  /// Converts the value in the file to bytes, seconds or FLOPs.
  double unit;
  bool allowsZero = false;
};

constexpr ClusterParameter kParameters[] = {
    {"memory_gib", &Cluster::memoryBytes, kGiB},
    {"driver_gib", &Cluster::driverBytes, kGiB, true},
    {"group_gib", &Cluster::communicatorBytes, kGiB, true},
    {"compute_capability", &Cluster::computeCapability, 1, true},
    {"processors", &Cluster::smCount, 1},
    {"memory_gb_s", &Cluster::memoryBandwidth, 1e9},
    {"cache_mib", &Cluster::cacheBytes, 1 << 20, true},
    {"launch_us", &Cluster::launchLatency, 1e-6, true},
    {"half_tflops", &Cluster::halfFlopsPerSecond, 1e12},
    {"tf32_tflops", &Cluster::tf32FlopsPerSecond, 1e12},
    {"f32_tflops", &Cluster::f32FlopsPerSecond, 1e12},
    {"attention_tflops", &Cluster::attentionFlopsPerSecond, 1e12},
    {"copy_gb_s", &Cluster::hostCopyBandwidth, 1e9},
    {"host_memory_gb_s", &Cluster::hostMemoryBandwidth, 1e9},
    {"link_gb_s", &Cluster::linkBandwidth, 1e9},
    {"link_us", &Cluster::linkLatency, 1e-6, true},
    {"network_gb_s", &Cluster::networkBandwidth, 1e9},
    {"network_us", &Cluster::networkLatency, 1e-6, true}};

/// Returns `cluster`, overridden by the keys that `source` sets.
Cluster applyClusterFile(Cluster cluster, const Source &source) {
  cluster.name = source.name;
  JsonReader::readFile(source, [&](JsonReader &json) {
    json["name"].read(cluster.name);
    json["device"].read(cluster.device, {"cpu", "cuda"});
    json["hosts"].read(cluster.hostCount, 1, dist::kMaxRanks);
    json["gpus_per_host"].read(cluster.gpusPerHost, 1, dist::kMaxRanks);
    for (const ClusterParameter &parameter : kParameters)
      if (JsonReader value = json[parameter.key]) {
        value.read(cluster.*parameter.member, parameter.allowsZero ? 0 : 1e-9,
                   parameter.unit == kGiB ? kMaxGiB : 1e9);
        cluster.*parameter.member *= parameter.unit;
        cluster.provenance.erase(parameter.key);
      }
    json["sources"].visitObject([&](JsonReader &sources) {
      for (const std::string &key : sources.getKeys())
        sources[key].read(cluster.provenance[key]);
    });
  });
  if (cluster.getGpuCount() > dist::kMaxRanks)
    throwInputError(
        source.name,
        "hosts ({}) x gpus_per_host ({}) exceeds the limit of {} GPUs",
        cluster.hostCount, cluster.gpusPerHost, dist::kMaxRanks);
  return cluster;
}

} // namespace

Cluster Cluster::getDefault() {
  return applyClusterFile({}, {"", kDefaultClusterJson});
}

Cluster Cluster::parse(const Source &source) {
  return applyClusterFile(getDefault(), source);
}

void Cluster::setProvenance(double Cluster::*parameter,
                            const std::string &description) {
  provenance[std::ranges::find(kParameters, parameter,
                               &ClusterParameter::member)
                 ->key] = description;
}

std::string Cluster::toJson() const {
  Json json{{"name", name},
            {"device", device == program::Device::Cpu ? "cpu" : "cuda"},
            {"hosts", hostCount},
            {"gpus_per_host", gpusPerHost}};
  for (const ClusterParameter &parameter : kParameters)
    json[parameter.key] =
        roundToSignificantDigits(this->*parameter.member / parameter.unit, 4);
  for (const ClusterParameter &parameter : kParameters)
    if (provenance.contains(parameter.key))
      json["sources"][parameter.key] = provenance.at(parameter.key);
  return formatJson(json);
}

} // namespace meshwright::planner
