// Checks reshard plans and send/receive plans against a brute-force reference
// that represents each shard as a set of element indices.

#include "passes/reshard/ReshardPlan.h"
#include "dialects/dist/Placement.h"
#include "passes/reshard/SendRecvPlan.h"

#include <bitset>
#include <catch2/catch.hpp>
#include <numeric>

using namespace meshwright;
using namespace meshwright::dist;

namespace {

const Shape kShape{6, 4, 5};
constexpr int kElementCount = 120;
/// Large enough that the bandwidth term of a cost outweighs the latency term.
constexpr int64_t kElementBytes = 4096;
using ElementSet = std::bitset<kElementCount>;

/// Returns every layout in which each axis of `mesh` is replicated, shards a
/// dimension (in any axis order) or, if `withPartials`, is a partial sum or
/// max.
std::vector<Layout> enumerateLayouts(const Mesh &mesh,
                                     bool withPartials = true) {
  std::vector<Layout> layouts{Layout::getReplicated(mesh, kShape)};
  for (size_t next = 0; next < layouts.size(); ++next) {
    Layout layout = layouts[next];
    auto addLayout = [&](const Layout &candidate) {
      if (std::ranges::find(layouts, candidate) == layouts.end())
        layouts.push_back(candidate);
    };
    for (Axis axis : layout.getReplicatedAxes()) {
      for (size_t dim = 0; dim < kShape.size(); ++dim)
        addLayout(layout.withSharding(dim, 0, axis));
      for (ReductionKind kind : {ReductionKind::Sum, ReductionKind::Max})
        if (withPartials)
          addLayout(layout.withPartial(axis, kind));
    }
  }
  return layouts;
}

std::string formatLayout(const Layout &layout) {
  std::string text;
  for (const Placement &placement : toPlacements(layout))
    text += toString(placement) + " ";
  return text;
}

/// Returns the global indices of the elements of `rank`, in storage order.
std::vector<int> getLocalElements(const Layout &layout, int64_t rank) {
  std::vector<int> elements;
  if (!layout.mesh->contains(rank))
    return elements;
  Coordinate coordinate = layout.mesh->getCoordinate(rank);
  SmallVector<Factor, 4> factors = layout.getFactors();
  for (int element = 0; element < kElementCount; ++element) {
    int64_t remainingIndex = element;
    bool isLocal = true;
    for (const Factor &factor : llvm::reverse(factors)) {
      Interval interval = factor.getShard(*layout.mesh, coordinate);
      isLocal &= interval.begin <= remainingIndex % factor.size &&
                 remainingIndex % factor.size < interval.end;
      remainingIndex /= factor.size;
    }
    if (isLocal)
      elements.push_back(element);
  }
  return elements;
}

ElementSet getElementSet(const Layout &layout, int64_t rank) {
  ElementSet set;
  for (int element : getLocalElements(layout, rank))
    set.set(element);
  return set;
}

/// The reference cost of converting between two layouts of one mesh in a single
/// step. The cost is infinite if no single op performs the conversion.
class ReferenceStep {
public:
  ReferenceStep(const Layout &source, const Layout &target)
      : source(source), target(target), mesh(*source.mesh) {
    for (Axis axis : source.getPartialAxes())
      if (source.getPartialKind(axis) != target.getPartialKind(axis))
        reducedAxes.push_back(axis);
    for (Axis axis : target.getPartialAxes())
      if (source.getPartialKind(axis) != target.getPartialKind(axis))
        newPartialAxes.push_back(axis);
  }

  double getCost() const {
    if (reducedAxes.empty())
      return newPartialAxes.empty() ? getExchangeCost() : getMakePartialCost();
    bool hasOneReductionKind = source.getPartialKind(reducedAxes.front()) ==
                               source.getPartialKind(reducedAxes.back());
    return newPartialAxes.empty() && hasOneReductionKind ? getReductionCost()
                                                         : INFINITY;
  }

private:
  double
  getMaxOverRanks(const std::function<size_t(int64_t)> &countElements) const {
    size_t maxCount = 0;
    for (int64_t rank : mesh.getRanks())
      maxCount = std::max(maxCount, countElements(rank));
    return static_cast<double>(maxCount);
  }
  static double getCollectiveCost(double elements) {
    return kLatencyBytes + elements * kElementBytes;
  }

  /// Whether, in each process group along `axes`, the `finer` shards are
  /// disjoint and their union is each member's `coarser` shard.
  bool isPartition(const Layout &finer, const Layout &coarser,
                   ArrayRef<Axis> axes) const {
    return llvm::all_of(mesh.getRanks(), [&](int64_t rank) {
      ElementSet shardUnion;
      size_t count = 0;
      for (int64_t member : mesh.getGroup(rank, axes)) {
        shardUnion |= getElementSet(finer, member);
        count += getElementSet(finer, member).count();
      }
      return shardUnion == getElementSet(coarser, rank) &&
             count == shardUnion.count();
    });
  }

  double getExchangeCost() const {
    double missingCount = getMaxOverRanks([&](int64_t rank) {
      return (getElementSet(target, rank) & ~getElementSet(source, rank))
          .count();
    });
    return missingCount == 0 ? 0 : getCollectiveCost(missingCount);
  }

  double getMakePartialCost() const {
    Axes paddedAxes;
    for (Axis axis : newPartialAxes)
      if (source.isShardedAlong(axis) &&
          target.getPartialKind(axis) == ReductionKind::Sum)
        paddedAxes.push_back(axis);
    return isPartition(source, target, paddedAxes) ? 0 : INFINITY;
  }

  double getReductionCost() const {
    auto groupSize = static_cast<double>(mesh.getAxisSize(reducedAxes));
    double size = getMaxOverRanks(
        [&](int64_t rank) { return getElementSet(target, rank).count(); });
    if (isPartition(target, source, {}))
      return getCollectiveCost(2 * size * (groupSize - 1) / groupSize);
    return isPartition(target, source, reducedAxes)
               ? getCollectiveCost(size * (groupSize - 1))
               : INFINITY;
  }

  const Layout &source, &target;
  const Mesh &mesh;
  Axes reducedAxes, newPartialAxes;
};

/// Executes the plan from `source` to `target`. Checks that it produces each
/// target shard and that each rank receives only its missing elements.
void checkSendRecvPlan(const Layout &source, const Layout &target) {
  for (const auto &[rank, rankPlan] : planSendRecv(source, target)) {
    std::vector<int> expected = getLocalElements(target, rank),
                     actual(expected.size(), -1);
    int64_t receivedCount = 0;
    auto copyRegions = [&](int64_t peer, ArrayRef<CopyRegion> regions) {
      std::vector<int> peerElements = getLocalElements(source, peer);
      for (const CopyRegion &region : regions)
        for (int64_t index = 0; index < region.size(); ++index)
          actual.at(region.target(index)) =
              peerElements.at(region.source(index));
    };
    copyRegions(rank, rankPlan.localCopies);
    for (const Message &message : rankPlan.receives) {
      copyRegions(message.peer, message.regions);
      receivedCount += message.getElementCount();
    }
    REQUIRE(actual == expected);
    REQUIRE(std::cmp_equal(
        receivedCount,
        (getElementSet(target, rank) & ~getElementSet(source, rank)).count()));
  }
}

const Mesh kMesh("grid", {"x", "y"}, {2, 3}, {5, 0, 3, 1, 4, 2});

} // namespace

TEST_CASE("planReshard returns legal steps with the minimum total cost") {
  std::vector<Layout> layouts = enumerateLayouts(kMesh);
  std::vector minCosts(layouts.size(), std::vector<double>(layouts.size()));
  for (size_t source = 0; source < layouts.size(); ++source)
    for (size_t target = 0; target < layouts.size(); ++target)
      minCosts[source][target] =
          ReferenceStep(layouts[source], layouts[target]).getCost();
  // Floyd-Warshall.
  for (size_t via = 0; via < layouts.size(); ++via)
    for (std::vector<double> &row : minCosts)
      for (size_t target = 0; target < layouts.size(); ++target)
        row[target] = std::min(row[target], row[via] + minCosts[via][target]);

  for (size_t source = 0; source < layouts.size(); ++source)
    for (size_t target = 0; target < layouts.size(); ++target) {
      CAPTURE(formatLayout(layouts[source]), formatLayout(layouts[target]));
      ReshardPlan plan =
          planReshard(layouts[source], layouts[target], kElementBytes);
      Layout current = layouts[source];
      double cost = 0;
      for (const ReshardStep &step : plan.steps) {
        cost += ReferenceStep(current, step.resultLayout).getCost();
        current = step.resultLayout;
      }
      REQUIRE((current == layouts[target]));
      CHECK(cost == Approx(plan.cost));
      CHECK(cost == Approx(minCosts[source][target]));
    }
}

TEST_CASE(
    "planReshard moves an axis to another dimension with one all-to-all") {
  Layout replicated = Layout::getReplicated(kMesh, kShape);
  Axis axis = GENERATE(0, 1);
  size_t sourceDim = GENERATE(0, 1, 2),
         targetDim = (sourceDim + GENERATE(1, 2)) % 3;
  ReshardPlan plan =
      planReshard(replicated.withSharding(sourceDim, 0, axis),
                  replicated.withSharding(targetDim, 0, axis), 4);
  REQUIRE(plan.steps.size() == 1);
  REQUIRE(plan.steps[0].kind == ReshardStep::Kind::AllToAll);
  REQUIRE((plan.steps[0].axes == Axes{axis}));
}

TEST_CASE(
    "planSendRecv delivers only missing elements, within and across meshes") {
  std::array otherMeshes{kMesh,
                         Mesh("disjoint", {"a", "b"}, {2, 2}, {6, 7, 8, 9}),
                         Mesh("overlapping", {"a"}, {4}, {7, 4, 6, 0}),
                         Mesh("nested", {"a"}, {2}, {3, 4})};
  for (const Mesh &otherMesh : otherMeshes)
    for (const Layout &source : enumerateLayouts(kMesh, false))
      for (const Layout &target : enumerateLayouts(otherMesh, false)) {
        checkSendRecvPlan(source, target);
        checkSendRecvPlan(target, source);
      }
}

TEST_CASE("planSendRecv balances sends across replicas") {
  Mesh source("source", {"x"}, {2}, {0, 1}),
      target("target", {"x"}, {4}, {2, 3, 4, 5});
  SendRecvPlan sendRecvPlan =
      planSendRecv(Layout::getReplicated(source, kShape),
                   Layout::getReplicated(target, kShape));
  REQUIRE(sendRecvPlan[0].sends.size() == 2);
  REQUIRE(sendRecvPlan[1].sends.size() == 2);
}

TEST_CASE(
    "planSendRecv handles the maximum rank count without testing all pairs") {
  constexpr int64_t kRanksPerMesh = kMaxRanks / 2;
  std::vector<int64_t> sourceRanks(kRanksPerMesh), targetRanks(kRanksPerMesh);
  std::iota(sourceRanks.begin(), sourceRanks.end(), 0);
  std::iota(targetRanks.begin(), targetRanks.end(), kRanksPerMesh);
  Mesh source("source", {"x"}, {kRanksPerMesh}, sourceRanks),
      target("target", {"x"}, {kRanksPerMesh}, targetRanks);
  auto getShardedLayout = [](const Mesh &mesh) {
    return Layout::getReplicated(mesh, {3 * kRanksPerMesh})
        .withSharding(0, 0, 0);
  };
  SendRecvPlan sendRecvPlan =
      planSendRecv(getShardedLayout(source), getShardedLayout(target));
  REQUIRE(std::ranges::all_of(sourceRanks, [&](int64_t rank) {
    const std::vector<Message> &sends = sendRecvPlan[rank].sends;
    return sends.size() == 1 && sends[0].peer == rank + kRanksPerMesh &&
           sends[0].getElementCount() == 3;
  }));
}
