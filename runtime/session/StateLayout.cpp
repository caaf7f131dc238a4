#include "runtime/session/StateLayout.h"

#include "runtime/core/Elements.h"
#include "runtime/core/Shard.h"
#include "support/Checksum.h"
#include "support/Format.h"

#include <algorithm>
#include <set>

using namespace meshwright::program;

namespace meshwright::runtime {

static std::string describeTensor(const Tensor &tensor) {
  return std::format("the {} \"{}\" of type {}{}", getRoleName(tensor.role),
                     tensor.name, getTypeName(tensor.type), tensor.shape);
}

bool isSharedState(const Tensor &tensor) {
  return isState(tensor.role) && !tensor.isConstant;
}

/// Returns a checksum of the placement of the state, or only of the weights.
static uint64_t computeLayoutChecksum(const Program &program,
                                      bool onlyWeights) {
  std::vector<uint64_t> tensorChecksums;
  for (const Tensor &tensor : program.tensors)
    tensorChecksums.push_back(computeChecksum(describeTensor(tensor)));
  // A sum does not depend on the order of the tensors.
  uint64_t checksum = onlyWeights ? computeChecksum(program.weightLayout) : 0;
  for (int rank = 0; rank < program.rankCount; ++rank) {
    const RankProgram &rankProgram =
        *RankProgramView(program, rank).rankProgram;
    auto addRecord = [&](uint64_t key, std::vector<int64_t> fields) {
      fields.append_range(
          std::array<int64_t, 2>{rank, static_cast<int64_t>(key)});
      checksum += computeChecksum(std::as_bytes(std::span(fields)));
    };
    if (!onlyWeights)
      addRecord(0, {rankProgram.hostArenaBytes, rankProgram.metricsOffset});
    for (const std::vector<Shard> &shards : getRankShards(program, rank))
      for (const Shard &shard : shards) {
        if (const Tensor &tensor = program.tensors[shard.tensor];
            !isSharedState(tensor) ||
            (onlyWeights && tensor.role != Role::Weight))
          continue;
        std::vector<int64_t> fields{std::to_underlying(shard.address.space),
                                    shard.address.offset, shard.region.begin,
                                    shard.region.end};
        for (auto [size, offset, extent] : shard.region.factors)
          fields.append_range(std::array{size, offset, extent});
        addRecord(tensorChecksums[shard.tensor], std::move(fields));
      }
  }
  return checksum;
}

uint64_t computeStateLayoutChecksum(const Program &program) {
  return computeLayoutChecksum(program, /*onlyWeights=*/false);
}

void checkSharedWeights(const Program &evaluator, const Program &reference,
                        std::string_view location) {
  bool isCompatible = computeLayoutChecksum(evaluator, /*onlyWeights=*/true) ==
                      computeLayoutChecksum(reference, /*onlyWeights=*/true);
  for (int rank = 0; rank < evaluator.rankCount; ++rank) {
    const RankProgram &own = *RankProgramView(evaluator, rank).rankProgram,
                      &other = *RankProgramView(reference, rank).rankProgram;
    isCompatible &= own.metricsOffset >= other.deviceStateBytes &&
                    own.hostArenaBytes <= other.hostArenaBytes;
  }
  if (!isCompatible)
    throwInputError(
        location, "the program shares the weights of another training program; "
                  "pass the session's first program to --share-weights");
}

void checkSameState(const Program &program, const Program &reference,
                    std::string_view location) {
  auto describeState = [](const Program &source) {
    std::set<std::string> descriptions;
    for (const Tensor &tensor : source.tensors)
      if (isSharedState(tensor))
        descriptions.insert(describeTensor(tensor));
    return descriptions;
  };
  std::set<std::string> actual = describeState(program),
                        expected = describeState(reference);
  std::vector<std::string> differences;
  std::ranges::set_symmetric_difference(actual, expected,
                                        std::back_inserter(differences));
  if (!differences.empty())
    throwInputError(location,
                    "the program {} {}, unlike the session's first program; "
                    "every batch must use the same weights and optimizer",
                    actual.contains(differences.front()) ? "has" : "lacks",
                    differences.front());
}

} // namespace meshwright::runtime
