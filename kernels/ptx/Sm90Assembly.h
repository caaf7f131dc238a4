// The assembly templates and descriptor encodings of the sm_90a instructions.
//
// This is the only definition of each. Device code passes a template to `asm`
// (see Sm90.h), and the GEMM generator emits it as LLVM inline assembly, so the
// header must compile for both the host and the device. `%N` is operand N, with
// results first. Shared memory addresses are 32-bit integers.

#ifndef MESHWRIGHT_KERNELS_PTX_SM90ASSEMBLY_H
#define MESHWRIGHT_KERNELS_PTX_SM90ASSEMBLY_H

#include <stddef.h>
#include <stdint.h>

namespace meshwright::ptx {

/// A constexpr string. Device code is compiled without `std::string`.
class Assembly {
public:
  constexpr Assembly(const char *text) { *this += text; }

  constexpr const char *data() const { return characters; }
  constexpr size_t size() const { return length; }

  friend constexpr Assembly operator+(Assembly left, const Assembly &right) {
    return left += right.characters;
  }
  /// Appends the non-negative `number` in decimal.
  friend constexpr Assembly operator+(const Assembly &left, int number) {
    char digit[] = {static_cast<char>('0' + number % 10), 0};
    return (number < 10 ? left : left + number / 10) + digit;
  }

private:
  constexpr Assembly &operator+=(const char *text) {
    for (; *text; ++text) {
      if (length + 1 == sizeof characters)
        __builtin_trap();
      characters[length++] = *text;
    }
    return *this;
  }

  char characters[1024] = {};
  size_t length = 0;
};

/// Returns a list of consecutive registers: ("%", 2, 3) gives "%2, %3, %4".
constexpr Assembly formatRegisters(const char *prefix, int first, int count) {
  Assembly list = Assembly(prefix) + first;
  for (int index = first + 1; index < first + count; ++index)
    list = list + ", " + prefix + index;
  return list;
}

//===----------------------------------------------------------------------===//
// Warp specialization
//===----------------------------------------------------------------------===//

/// Sets `predicate` in exactly one lane of the warp.
constexpr Assembly formatElect(const char *predicate) {
  return Assembly("elect.sync _|") + predicate + ", -1;";
}

/// Changes the warpgroup's registers per thread. An increase blocks until other
/// warpgroups have released enough registers.
constexpr Assembly formatSetMaxRegisters(int registerCount, bool increases) {
  return Assembly("setmaxnreg.") + (increases ? "inc" : "dec") +
         ".sync.aligned.u32 " + registerCount + ";";
}

//===----------------------------------------------------------------------===//
// mbarrier
//===----------------------------------------------------------------------===//

// An mbarrier completes a phase when its arrival count and its expected
// transaction bytes are both reached. A new mbarrier behaves as if it had just
// completed a phase of parity 1. Operand 0 is always the mbarrier's address.

/// Operand 1 is the arrival count.
constexpr Assembly kMbarrierInit = "mbarrier.init.shared.b64 [%0], %1;";
constexpr Assembly kMbarrierArrive = "mbarrier.arrive.shared.b64 _, [%0];";
/// The address is a result of `kMapToClusterBlock`.
constexpr Assembly kMbarrierArriveCluster =
    "mbarrier.arrive.shared::cluster.b64 _, [%0];";
/// Operand 1 is the number of bytes that TMA loads will deliver.
constexpr Assembly kMbarrierArriveExpectTx =
    "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;";
/// Spins until the phase whose parity is operand 1 has completed.
constexpr Assembly kMbarrierWait =
    "{ .reg .pred done; retry: "
    "mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra retry; }";

/// Result: the shared memory address %1 in block %2 of the cluster.
constexpr Assembly kMapToClusterBlock = "mapa.shared::cluster.u32 %0, %1, %2;";

//===----------------------------------------------------------------------===//
// TMA and stmatrix
//===----------------------------------------------------------------------===//

/// A `CUtensorMap`.
struct alignas(128) TensorMap {
  char bytes[128];
};

/// Loads the box of tensor map %1 at `coordinates` (innermost first) to address
/// %0, and completes its bytes on mbarrier %2. Out-of-bounds elements are zero.
/// A nonzero `multicastMask` selects the blocks of the cluster that receive
/// both the box and the mbarrier update.
constexpr Assembly formatTmaLoad(int rank, const Assembly &coordinates,
                                 int multicastMask = 0) {
  return Assembly("cp.async.bulk.tensor.") + rank +
         "d.shared::cluster.global.mbarrier::complete_tx::bytes" +
         (multicastMask ? ".multicast::cluster" : "") + " [%0], [%1, {" +
         coordinates + "}], [%2]" +
         (multicastMask ? Assembly(", ") + multicastMask : "") + ";";
}

/// Stores the box at address %1 to tensor map %0, as its own bulk group.
constexpr Assembly formatTmaStore(int rank, const Assembly &coordinates) {
  return Assembly("cp.async.bulk.tensor.") + rank +
         "d.global.shared::cta.bulk_group [%0, {" + coordinates +
         "}], [%1]; cp.async.bulk.commit_group;";
}

/// Waits until this thread's TMA stores have read their shared memory.
constexpr Assembly kTmaStoreWait = "cp.async.bulk.wait_group.read 0;";

/// Orders ordinary shared memory accesses before later TMA accesses.
constexpr Assembly kFenceProxyAsync = "fence.proxy.async.shared::cta;";

/// Stores four 8x8 matrices of 16-bit elements. In lane i, %0 is the address of
/// row i % 8 of matrix i / 8.
constexpr Assembly kStoreMatrices =
    "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};";

//===----------------------------------------------------------------------===//
// wgmma
//===----------------------------------------------------------------------===//

constexpr Assembly kWgmmaFence = "wgmma.fence.sync.aligned;";
constexpr Assembly kWgmmaCommit = "wgmma.commit_group.sync.aligned;";

/// Waits until at most `pendingGroupCount` committed groups are in flight.
constexpr Assembly formatWgmmaWait(int pendingGroupCount) {
  return Assembly("wgmma.wait_group.sync.aligned ") + pendingGroupCount + ";";
}

/// A 64 x `n` x 16 MMA with f32 `accumulators` and inputs of `type`, "bf16" or
/// "f16". `a` is a register fragment if `isAInRegisters`, else a
/// descriptor; `b` is a descriptor. If the predicate `accumulates` is false,
/// the accumulators are overwritten.
constexpr Assembly formatWgmma(int n, const char *type,
                               const Assembly &accumulators, const Assembly &a,
                               bool isAInRegisters, const char *b,
                               bool isBKMajor, const char *accumulates,
                               bool isAKMajor = true) {
  return Assembly("wgmma.mma_async.sync.aligned.m64n") + n + "k16.f32." + type +
         "." + type + " {" + accumulators + "}, " +
         (isAInRegisters ? "{" + a + "}" : a) + ", " + b + ", " + accumulates +
         ", 1, 1, " +
         (isAInRegisters ? ""
          : isAKMajor    ? "0, "
                         : "1, ") +
         (isBKMajor ? "0;" : "1;");
}

/// A 64 x `n` x 32 MMA with inputs of "e4m3" or "e5m2". `a` and `b` are K-major
/// descriptors.
constexpr Assembly formatFp8Wgmma(int n, const char *aType, const char *bType,
                                  const Assembly &accumulators, const char *a,
                                  const char *b, const char *accumulates) {
  return Assembly("wgmma.mma_async.sync.aligned.m64n") + n + "k32.f32." +
         aType + "." + bType + " {" + accumulators + "}, " + a + ", " + b +
         ", " + accumulates + ", 1, 1;";
}

// A shared memory matrix descriptor is two 32-bit words. The low word is
//   (address & kDescriptorAddressMask) / kDescriptorUnit
//     + encodeLeadingByteOffset(...).

/// Descriptors count addresses and offsets in units of this many bytes.
constexpr uint32_t kDescriptorUnit = 16;
constexpr uint32_t kDescriptorAddressMask = (1 << 18) - 1;
/// The 128-byte swizzle pattern repeats every eight rows.
constexpr uint32_t kSwizzleRowBytes = 128,
                   kSwizzleAtomBytes = 8 * kSwizzleRowBytes;
/// The stride byte offset of one swizzle atom, and the 128-byte swizzle mode.
constexpr uint32_t kDescriptorHighWord =
    kSwizzleAtomBytes / kDescriptorUnit | 1 << 30;

/// `bytes` is the distance between 64-column boxes of an MN-major matrix. Other
/// matrices ignore the field, and use the default.
constexpr uint32_t encodeLeadingByteOffset(uint32_t bytes = kDescriptorUnit) {
  return bytes / kDescriptorUnit << 16;
}

} // namespace meshwright::ptx

#endif // MESHWRIGHT_KERNELS_PTX_SM90ASSEMBLY_H
