// Device functions for the sm_90a instructions of Sm90Assembly.h.

#ifndef MESHWRIGHT_KERNELS_PTX_SM90_H
#define MESHWRIGHT_KERNELS_PTX_SM90_H

#include "kernels/ptx/Sm80.h"
#include "kernels/ptx/Sm90Assembly.h"

namespace meshwright::ptx {

/// Returns true in exactly one lane of the warp.
inline bool electLane() {
  uint32_t elected = 0;
  asm volatile(
      ("{ .reg .pred p; " + formatElect("p") + " selp.b32 %0, 1, 0, p; }")
      : "=r"(elected));
  return elected;
}

template <int RegisterCount, bool Increases>
void setMaxRegisters() {
  asm volatile((formatSetMaxRegisters(RegisterCount, Increases)) :);
}

inline void fenceProxyAsync() { asm volatile((kFenceProxyAsync)::: "memory"); }

inline void initializeMbarrier(uint64_t &barrier, int arrivalCount) {
  asm volatile((kMbarrierInit)::"r"(getSharedAddress(&barrier)),
               "r"(arrivalCount)
               : "memory");
}

inline void arriveAndExpectBytes(uint32_t barrier, int byteCount) {
  asm volatile((kMbarrierArriveExpectTx)::"r"(barrier), "r"(byteCount)
               : "memory");
}

/// Synchronizes the warp, and then arrives at `barrier` from one lane.
inline void arriveOncePerWarp(uint64_t &barrier) {
  asm volatile(("{ .reg .pred p; bar.warp.sync -1; " + formatElect("p") +
                " @p " + kMbarrierArrive +
                " }")::"r"(getSharedAddress(&barrier))
               : "memory");
}

inline void waitForPhase(uint64_t &barrier, uint32_t parity) {
  asm volatile((kMbarrierWait)::"r"(getSharedAddress(&barrier)), "r"(parity)
               : "memory");
}

/// Loads the box at (`x`, `y`, `z`, `w`) of a four-dimensional `tensorMap`.
inline void issueTmaLoad(uint32_t destination, const void *tensorMap, int x,
                         int y, int z, int w, uint32_t barrier) {
  asm volatile((formatTmaLoad(4, "%3, %4, %5, %6"))::"r"(destination),
               "l"(tensorMap), "r"(barrier), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

/// Stores the box at (`x`, `y`, `z`, `w`) of a four-dimensional `tensorMap`.
inline void issueTmaStore(const void *tensorMap, int x, int y, int z, int w,
                          uint32_t source) {
  asm volatile((formatTmaStore(4, "%2, %3, %4, %5"))::"l"(tensorMap),
               "r"(source), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

/// Waits until the warp's TMA stores have read their shared memory.
inline void waitForTmaStores() {
  asm volatile((kTmaStoreWait + " bar.warp.sync -1;")::: "memory");
}

inline void storeMatrices(uint32_t rowAddress, const uint32_t (&x)[4]) {
  asm volatile((kStoreMatrices)::"r"(rowAddress), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}

inline void fenceWgmma() { asm volatile((kWgmmaFence)::: "memory"); }
inline void commitWgmma() { asm volatile((kWgmmaCommit)::: "memory"); }

/// Stops the compiler from moving accesses of `registers` across this call,
/// since wgmma writes them asynchronously.
template <int FragmentCount>
void fenceRegisters(float (&registers)[FragmentCount][4]) {
#pragma unroll
  for (int index = 0; index < 4 * FragmentCount; ++index)
    asm volatile("" : "+f"(registers[index / 4][index % 4])::"memory");
}

template <int PendingGroupCount>
void waitForWgmmaGroups() {
  asm volatile((formatWgmmaWait(PendingGroupCount))::: "memory");
}

/// Returns the low word of the descriptor of the 64-column box at `address`. An
/// MN-major matrix continues in further boxes, `boxStride` bytes apart.
inline uint32_t makeDescriptorLowWord(uint32_t address,
                                      uint32_t boxStride = kDescriptorUnit) {
  return (address & kDescriptorAddressMask) / kDescriptorUnit |
         encodeLeadingByteOffset(boxStride);
}

/// Issues `c (+)= a * b` with the shape m64n64k16. `bDescriptor` is the low
/// word of the descriptor of b.
template <bool IsBKMajor>
void issueWgmma(float (&c)[8][4], const uint32_t (&a)[4], uint32_t bDescriptor,
                bool accumulates) {
#define FRAGMENT(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
  asm volatile(("{ .reg .b64 b; .reg .pred p; mov.b64 b, {%36, %37}; "
                "setp.ne.b32 p, %38, 0; " +
                formatWgmma(64, HALF_TYPE, formatRegisters("%", 0, 32),
                            formatRegisters("%", 32, 4),
                            /*isAInRegisters=*/true, "b", IsBKMajor, "p") +
                " }")
               : FRAGMENT(0), FRAGMENT(1), FRAGMENT(2), FRAGMENT(3),
                 FRAGMENT(4), FRAGMENT(5), FRAGMENT(6), FRAGMENT(7)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(bDescriptor),
                 "n"(kDescriptorHighWord), "r"(int{accumulates}));
}

/// Likewise, with K-major a and b that are both in shared memory.
inline void issueSharedWgmma(float (&c)[8][4], uint32_t aDescriptor,
                             uint32_t bDescriptor, bool accumulates) {
  asm volatile(
      ("{ .reg .b64 a, b; .reg .pred p; mov.b64 a, {%32, %34}; "
       "mov.b64 b, {%33, %34}; setp.ne.b32 p, %35, 0; " +
       formatWgmma(64, HALF_TYPE, formatRegisters("%", 0, 32), "a",
                   /*isAInRegisters=*/false, "b", /*isBKMajor=*/true, "p") +
       " }")
      : FRAGMENT(0), FRAGMENT(1), FRAGMENT(2), FRAGMENT(3), FRAGMENT(4),
        FRAGMENT(5), FRAGMENT(6), FRAGMENT(7)
      : "r"(aDescriptor), "r"(bDescriptor), "n"(kDescriptorHighWord),
        "r"(int{accumulates}));
}

/// Issues `c += a * b` with the shape m64n256, from shared memory.
/// `Instruction(accumulators)` formats the wgmma for the descriptors "a" and
/// "b".
template <Assembly (*Instruction)(const Assembly &)>
void issueWideWgmma(float (&c)[32][4], uint32_t aDescriptor,
                    uint32_t bDescriptor) {
#define FRAGMENTS(i)                                                           \
  FRAGMENT(i), FRAGMENT((i) + 1), FRAGMENT((i) + 2), FRAGMENT((i) + 3)
  asm volatile(
      ("{ .reg .b64 a, b; mov.b64 a, {%128, %130}; mov.b64 b, {%129, %130}; " +
       Instruction(formatRegisters("%", 0, 128)) + " }")
      : FRAGMENTS(0), FRAGMENTS(4), FRAGMENTS(8), FRAGMENTS(12), FRAGMENTS(16),
        FRAGMENTS(20), FRAGMENTS(24), FRAGMENTS(28)
      : "r"(aDescriptor), "r"(bDescriptor), "n"(kDescriptorHighWord));
#undef FRAGMENTS
#undef FRAGMENT
}

} // namespace meshwright::ptx

#endif // MESHWRIGHT_KERNELS_PTX_SM90_H
