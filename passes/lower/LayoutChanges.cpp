#include "passes/lower/LayoutChanges.h"

#include "dialects/comm/Comm.h"
#include "passes/analysis/StepFunction.h"
#include "passes/lower/ProcessGroup.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace meshwright::dist;
using meshwright::exec::InsertedSlice;
using meshwright::exec::RankDependentInt;
using meshwright::exec::StridedIndexMap;

namespace meshwright {
namespace {

/// A copy region with the same shape on all ranks of a class, at offsets that
/// depend on the rank.
struct RankDependentRegion {
  StridedIndexMap from, to;
  RankDependentInt fromShift, toShift;

  Array extractFrom(const Array &x) const {
    return view(x, from, from.size(), fromShift);
  }
};

class LayoutChangeLowering {
public:
  LayoutChangeLowering(Operation *op, const Array &x, RankClass &ranks)
      : op(op), x(x), ranks(ranks), builder(ranks.builder),
        source(x ? getLayoutAttr(op->getOperand(0))
                 : cast<comm::RecvOp>(op).getSource()),
        target(op->getNumResults() > 0 ? getLayoutAttr(op->getResult(0))
                                       : cast<comm::SendOp>(op).getTarget()),
        from(source.getValue()), to(target.getValue()),
        type(x ? x.getElementType() : dist::getScalarType(op->getResult(0))) {}

  Array lowerSlice() { return copyIntersection(to); }

  Array lowerMakePartial() {
    Axes zeroedAxes;
    for (Partial partial : to.partials)
      if (partial.kind == ReductionKind::Sum && !from.usesAxis(partial.axis))
        zeroedAxes.push_back(partial.axis);
    Array contribution = ranks.keepOnFirstRank(x, *to.mesh, zeroedAxes);
    return from.dims == to.dims ? contribution
                                : LayoutChangeLowering(op, contribution, ranks)
                                      .copyIntersection(to);
  }

  Array lowerAllReduce() { return getGroup().allReduce(x, getReductionKind()); }

  /// Uneven shards are padded to the size of the first, which is the largest.
  Array lowerAllGather() {
    ProcessGroup members = getGroup();
    if (std::optional<StridedIndexMap> concatenationMap =
            getEvenConcatenationMap(from))
      return view(members.allGather(x), *concatenationMap,
                  ranks.getLocalShape(to));
    int64_t chunkSize =
        llvm::product_of(from.getLocalShape(members.getCoordinate(0)));
    Array gathered = members.allGather(pad(flatten(x), 0, 0, chunkSize));
    SmallVector<InsertedSlice> pieces;
    for (int64_t member : llvm::seq(members.getMemberCount()))
      for (const CopyRegion &region :
           intersectShards({from, members.getCoordinate(member)},
                           {to, ranks.getFirstCoordinate(*to.mesh)}))
        pieces.push_back({view(gathered,
                               region.source.withOffset(region.source.offset +
                                                        member * chunkSize),
                               region.size()),
                          region.target});
    return builder.insertSlices(ranks.getLocalShape(to), type, pieces);
  }

  Array lowerReduceScatter() {
    ProcessGroup members = getGroup();
    int64_t chunkSize =
        llvm::product_of(to.getLocalShape(members.getCoordinate(0)));
    SmallVector<InsertedSlice> pieces;
    if (std::optional<StridedIndexMap> concatenationMap =
            getEvenConcatenationMap(to))
      pieces.push_back({x, *concatenationMap});
    else
      for (int64_t member : llvm::seq(members.getMemberCount()))
        for (const CopyRegion &region :
             intersectShards({from, ranks.getFirstCoordinate(*from.mesh)},
                             {to, members.getCoordinate(member)}))
          pieces.push_back({view(x, region.source, region.size()),
                            region.target.withOffset(region.target.offset +
                                                     member * chunkSize)});
    Array sums = members.reduceScatter(
        builder.insertSlices(members.getMemberCount() * chunkSize, type,
                             pieces),
        getReductionKind());
    Shape shape = ranks.getLocalShape(to);
    return view(sums, StridedIndexMap::getDense(llvm::product_of(shape)),
                shape);
  }

  Array lowerExchange(SendRecvPlanCache &sendRecvPlans) {
    const SendRecvPlan &plan =
        sendRecvPlans.getPlan(source, target, ranks.microBatches.begin);
    const RankSendRecvPlan &firstRankPlan = plan.at(ranks.getRanks().front());
    SmallVector<Attribute> peers;
    auto addMessage = [&](std::vector<Message> RankSendRecvPlan::*messages,
                          size_t index) {
      auto getMessage = [&](int64_t rank) -> auto & {
        return (plan.at(rank).*messages)[index];
      };
      peers.push_back(exec::RankDependentIntAttr::get(
          op->getContext(), ranks.tabulateByRank([&](int64_t rank) {
            return getMessage(rank).peer;
          })));
      return mergeRankRegions(
          [&](int64_t rank) { return ArrayRef(getMessage(rank).regions); });
    };

    SmallVector<Value> sent;
    for (size_t index : llvm::seq(firstRankPlan.sends.size()))
      sent.push_back(
          packMessage(addMessage(&RankSendRecvPlan::sends, index)).value);
    std::vector<std::vector<RankDependentRegion>> receivedRegions;
    SmallVector<Type> types;
    for (auto [index, message] : llvm::enumerate(firstRankPlan.receives)) {
      receivedRegions.push_back(addMessage(&RankSendRecvPlan::receives, index));
      types.push_back(
          exec::Builder::getFlatType(message.getElementCount(), type));
    }
    ValueRange received;
    if (!peers.empty())
      received =
          exec::ExchangeOp::create(builder, types, sent,
                                   builder.getArrayAttr(peers), getChannelId())
              .getReceived();
    if (op->getNumResults() == 0)
      return {};

    SmallVector<InsertedSlice> pieces;
    for (const RankDependentRegion &region : mergeRankRegions(
             [&](int64_t rank) { return ArrayRef(plan.at(rank).localCopies); }))
      pieces.push_back({region.extractFrom(x), region.to, region.toShift});
    for (auto [message, regions] : llvm::zip(received, receivedRegions))
      unpackMessage(builder.wrapTensor(message), regions, pieces);
    return builder.insertSlices(ranks.getLocalShape(to), type, pieces);
  }

private:
  int64_t getChannelId() const {
    auto channelId = op->getAttrOfType<IntegerAttr>(kChannelIdAttrName);
    return channelId ? channelId.getInt() : 0;
  }
  ProcessGroup getGroup() const {
    return {ranks, *to.mesh, comm::getMeshAxes(op), getChannelId()};
  }
  ReductionKind getReductionKind() const {
    return from.getPartialKind(comm::getMeshAxes(op).front())
        .value_or(ReductionKind::Sum);
  }

  /// Returns the rank's shard of `layout`, with the elements that `x` has and
  /// zeros elsewhere.
  Array copyIntersection(const Layout &layout) {
    auto getRegionsAt = [&](const Coordinate &coordinate) {
      return intersectShards({from, coordinate}, {layout, coordinate});
    };
    SmallVector<InsertedSlice> pieces;
    for (auto [index, region] :
         llvm::enumerate(getRegionsAt(ranks.getFirstCoordinate(*from.mesh)))) {
      auto getRankOffset = [&](StridedIndexMap CopyRegion::*side) {
        return ranks.tabulateByCoordinate(
            *from.mesh, [&](const Coordinate &coordinate) {
              return (getRegionsAt(coordinate)[index].*side).offset;
            });
      };
      pieces.push_back({view(x, region.source.withOffset(0), region.size(),
                             getRankOffset(&CopyRegion::source)),
                        region.target.withOffset(0),
                        getRankOffset(&CopyRegion::target)});
    }
    return builder.insertSlices(ranks.getLocalShape(layout), type, pieces);
  }

  /// Maps each element of the gathered shard to its index in the concatenation
  /// of the group's shards of `finer`. Returns nothing if those shards are
  /// uneven.
  std::optional<StridedIndexMap>
  getEvenConcatenationMap(const Layout &finer) const {
    const Mesh &mesh = *finer.mesh;
    Axes axes = comm::getMeshAxes(op);
    SmallVector<Factor, 4> factors = finer.getFactors();
    Shape extents, sizes, strides;
    for (const Factor &factor : factors)
      extents.push_back(
          factor.getShard(mesh, ranks.getFirstCoordinate(mesh)).size());
    for (auto [factor, extent, stride] :
         llvm::zip_equal(factors, extents, exec::getRowMajorStrides(extents))) {
      for (Axis axis : factor.axes) {
        const auto *found = llvm::find(axes, axis);
        if (found == axes.end())
          continue;
        if (factor.size % mesh.getAxisSize(factor.axes) != 0)
          return std::nullopt;
        sizes.push_back(mesh.getAxisSize(axis));
        strides.push_back(
            llvm::product_of(extents) *
            mesh.getAxisSize(ArrayRef<Axis>(found + 1, axes.end())));
      }
      sizes.push_back(extent);
      strides.push_back(stride);
    }
    return StridedIndexMap::getStrided(sizes, strides);
  }

  std::vector<RankDependentRegion> mergeRankRegions(
      llvm::function_ref<ArrayRef<CopyRegion>(int64_t)> getCopyRegions) const {
    std::vector<RankDependentRegion> merged;
    for (auto [index, region] :
         llvm::enumerate(getCopyRegions(ranks.getRanks().front()))) {
      auto getRankOffset = [&](StridedIndexMap CopyRegion::*side) {
        return ranks.tabulateByRank([&](int64_t rank) {
          return (getCopyRegions(rank)[index].*side).offset;
        });
      };
      merged.push_back({region.source.withOffset(0),
                        region.target.withOffset(0),
                        getRankOffset(&CopyRegion::source),
                        getRankOffset(&CopyRegion::target)});
    }
    return merged;
  }

  Array packMessage(ArrayRef<RankDependentRegion> regions) const {
    return concat(llvm::map_to_vector(regions,
                                      [&](const RankDependentRegion &region) {
                                        return region.extractFrom(x);
                                      }),
                  0);
  }

  static void unpackMessage(const Array &message,
                            ArrayRef<RankDependentRegion> regions,
                            SmallVector<InsertedSlice> &pieces) {
    int64_t begin = 0;
    for (const RankDependentRegion &region : regions) {
      int64_t end = begin + region.to.size();
      pieces.push_back({exec::slice(message, 0, std::exchange(begin, end), end),
                        region.to, region.toShift});
    }
  }

  Operation *op;
  Array x;
  RankClass &ranks;
  exec::Builder &builder;
  LayoutAttr source, target;
  const Layout &from, &to;
  Type type;
};

} // namespace

bool isLayoutChange(Operation *op) {
  return isa<comm::CommDialect>(op->getDialect()) ||
         isa<SliceOp, MakePartialOp>(op);
}

Array lowerLayoutChange(Operation *op, const Array &x, RankClass &ranks,
                        SendRecvPlanCache &sendRecvPlans) {
  LayoutChangeLowering lowering(op, x, ranks);
  return llvm::TypeSwitch<Operation *, Array>(op)
      .Case([&](SliceOp) { return lowering.lowerSlice(); })
      .Case([&](MakePartialOp) { return lowering.lowerMakePartial(); })
      .Case([&](comm::AllReduceOp) { return lowering.lowerAllReduce(); })
      .Case([&](comm::AllGatherOp) { return lowering.lowerAllGather(); })
      .Case(
          [&](comm::ReduceScatterOp) { return lowering.lowerReduceScatter(); })
      .Default(
          [&](Operation *) { return lowering.lowerExchange(sendRecvPlans); });
}

} // namespace meshwright
