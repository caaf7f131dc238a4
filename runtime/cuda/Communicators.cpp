#include "runtime/cuda/Communicators.h"

#include "support/Format.h"

#include <algorithm>
#include <numeric>
#include <set>

using namespace meshwright::program;

namespace meshwright::runtime::cuda {
namespace {

/// Stands for the communicator of the exchanges among process group indices.
constexpr int64_t kWorld = -1;

void check(ncclResult_t result) {
  if (result == ncclSuccess)
    return;
  std::string_view detail = ncclGetLastError(nullptr);
  throw RunError(std::format("NCCL: {}. {}{}", ncclGetErrorString(result),
                             detail, getNcclErrorHint(detail)));
}

ncclDataType_t getNcclDataType(ElementType type) {
  switch (type) {
  case ElementType::F32:
    return ncclFloat32;
  case ElementType::BF16:
    return ncclBfloat16;
  case ElementType::F16:
    return ncclFloat16;
  case ElementType::I64:
    return ncclInt64;
  case ElementType::I32:
    return ncclInt32;
  case ElementType::Bool:
  case ElementType::F8E4M3:
  case ElementType::F8E5M2:
    return ncclUint8;
  }
  std::unreachable();
}

ncclRedOp_t getNcclReduction(ReductionKind reduction) {
  switch (reduction) {
  case ReductionKind::Sum:
    return ncclSum;
  case ReductionKind::Max:
    return ncclMax;
  case ReductionKind::Min:
    return ncclMin;
  }
  std::unreachable();
}

bool hasExchanges(const Program &program) {
  for (const RankProgram &rankProgram : program.rankPrograms)
    for (const Fragment &fragment : rankProgram.fragments)
      for (const Launch &launch : fragment.launches)
        if (std::holds_alternative<Exchange>(launch.call))
          return true;
  return false;
}

void setEnvironment(const Rank &rank, GpuSharing sharing) {
  for (const auto &[name, value] : getNcclDefaults(rank.allOnOneHost, sharing))
    setenv(name.c_str(), value.c_str(), /*replace=*/0);
  // NCCL rejects two ranks on one GPU unless their host IDs differ. Other ranks
  // keep the real ID, and with it NVLink.
  if (sharing.byThisRank)
    setenv("NCCL_HOSTID",
           std::format("meshwright-rank-{}", rank.getIndex()).c_str(),
           /*replace=*/1);
}

} // namespace

Communicators::Communicator
Communicators::createCommunicator(std::span<const int32_t> members,
                                  Transport &transport) {
  constexpr std::string_view kOperation = "starting NCCL";
  auto position = static_cast<int>(
      std::ranges::find(members, transport.getRank()) - members.begin());
  ncclUniqueId id{};
  if (position == 0) {
    check(ncclGetUniqueId(&id));
    for (int32_t member : members.subspan(1))
      transport.send(member, asBytes(id), kOperation);
  } else {
    transport.receive(members[0], asMutableBytes(id), kOperation);
  }
  Communicator communicator;
  check(ncclCommInitRank(std::out_ptr(communicator),
                         static_cast<int>(members.size()), id, position));
  return communicator;
}

void Communicators::connect(const Program &program,
                            std::span<const ResolvedLaunch> actions,
                            const Rank &rank, const Gpu &gpu, CUstream stream) {
  std::set<int64_t> usedGroups;
  if (hasExchanges(program))
    usedGroups.insert(kWorld);
  for (const ResolvedLaunch &action : actions)
    if (action.getCallAs<Collective>())
      usedGroups.insert(action.integerArguments[0]);
  if (usedGroups.empty())
    return;

  int version = 0;
  check(ncclGetVersion(&version));
  checkNcclVersion(version);
  setEnvironment(rank, gpu.getSharing());
  std::vector<int32_t> allRanks(program.rankCount);
  std::iota(allRanks.begin(), allRanks.end(), 0);
  // `ncclCommInitRank` blocks, so all ranks create communicators in the same
  // order.
  for (int64_t group : usedGroups)
    if (Communicator &communicator =
            communicators[group == kWorld ? std::vector<int32_t>()
                                          : program.processGroups[group]];
        !communicator)
      communicator = createCommunicator(
          group == kWorld ? allRanks : program.processGroups[group],
          rank.transport);
  if (usedGroups.contains(kWorld))
    warmUpSendRecv(actions, stream);
  warmUpCollectives(program, actions, stream);
}

/// Sends one byte over each peer connection that an exchange will use.
void Communicators::warmUpSendRecv(std::span<const ResolvedLaunch> actions,
                                   CUstream stream) {
  std::set<std::pair<int, bool>> links;
  for (const ResolvedLaunch &action : actions)
    for (size_t i = 0;
         action.getCallAs<Exchange>() && i < action.integerArguments.size();
         ++i)
      links.emplace(action.integerArguments[i],
                    action.launch->operands[i].isRead);
  warmUpBuffer =
      Memory(MemorySpace::Device, std::ssize(links), "NCCL's warm-up messages");
  std::byte *byte = warmUpBuffer.data();
  ncclComm_t world = communicators.at({}).get();
  check(ncclGroupStart());
  for (auto [peer, sends] : links)
    check(sends ? ncclSend(byte++, 1, ncclUint8, peer, world, stream)
                : ncclRecv(byte++, 1, ncclUint8, peer, world, stream));
  check(ncclGroupEnd());
}

/// Runs each distinct collective once, since NCCL's algorithm, and therefore
/// its connections, depend on the size and the type.
void Communicators::warmUpCollectives(const Program &program,
                                      std::span<const ResolvedLaunch> actions,
                                      CUstream stream) const {
  std::set<
      std::tuple<int64_t, CollectiveKind, ReductionKind, ElementType, int64_t>>
      warmedUp;
  for (const ResolvedLaunch &action : actions)
    if (const auto *call = action.getCallAs<Collective>();
        call &&
        warmedUp
            .emplace(action.integerArguments[0], call->kind, call->reduction,
                     call->type, action.getOperandByteCount(0))
            .second)
      launch(program, action, stream);
}

void Communicators::launch(const Program &program, const ResolvedLaunch &action,
                           CUstream stream) const {
  if (const auto *call = action.getCallAs<Exchange>()) {
    ncclComm_t world = communicators.at({}).get();
    check(ncclGroupStart());
    for (size_t i = 0; i < action.operandAddresses.size(); ++i) {
      size_t count =
          action.getOperandByteCount(i) / getElementByteWidth(call->type);
      auto peer = static_cast<int>(action.integerArguments[i]);
      check(action.launch->operands[i].isRead
                ? ncclSend(action.operandAddresses[i], count,
                           getNcclDataType(call->type), peer, world, stream)
                : ncclRecv(action.operandAddresses[i], count,
                           getNcclDataType(call->type), peer, world, stream));
    }
    return check(ncclGroupEnd());
  }

  const Collective &call = *action.getCallAs<Collective>();
  ncclComm_t group =
      communicators.at(program.processGroups[action.integerArguments[0]]).get();
  void *source = action.operandAddresses[0],
       *result = action.operandAddresses[1];
  // NCCL's count is the number of elements of one rank's shard.
  size_t count =
      std::min(action.getOperandByteCount(0), action.getOperandByteCount(1)) /
      getElementByteWidth(call.type);
  ncclDataType_t type = getNcclDataType(call.type);
  ncclRedOp_t operation = getNcclReduction(call.reduction);
  switch (call.kind) {
  case CollectiveKind::AllReduce:
    return check(
        ncclAllReduce(source, result, count, type, operation, group, stream));
  case CollectiveKind::AllGather:
    return check(ncclAllGather(source, result, count, type, group, stream));
  case CollectiveKind::ReduceScatter:
    return check(ncclReduceScatter(source, result, count, type, operation,
                                   group, stream));
  }
}

void Communicators::leakCommunicators() {
  for (auto &[group, communicator] : communicators)
    std::ignore = communicator.release();
  communicators.clear();
}

void Communicators::checkAsyncErrors() const {
  for (const auto &[group, communicator] : communicators) {
    ncclResult_t state = ncclSuccess;
    check(ncclCommGetAsyncError(communicator.get(), &state));
    check(state);
  }
}

} // namespace meshwright::runtime::cuda
