// Serializes `exec.copy` and `exec.zero`.

#include "dialects/exec/Exec.h"

namespace meshwright::exec {

std::optional<Stream> CopyOp::getRequiredStream() { return Stream::Copy; }

void CopyOp::serialize(CallSerializer &serializer, program::Launch &launch) {
  launch.call = program::Copy{};
}

// A memset can clear the elements of a contiguous range in any order.
bool ZeroOp::supportsLayout(unsigned position, const StridedIndexMap &indexMap,
                            const RankDependentInt &shift) {
  return indexMap.getSpan() == indexMap.size() && !indexMap.isBroadcast();
}

void ZeroOp::serialize(CallSerializer &serializer, program::Launch &launch) {
  launch.call = program::ZeroFill{};
}

} // namespace meshwright::exec
