// Device functions for the PTX instructions of sm_80 and later. The macro
// HALF_TYPE is the 16-bit element type, "bf16" or "f16".

#ifndef MESHWRIGHT_KERNELS_PTX_SM80_H
#define MESHWRIGHT_KERNELS_PTX_SM80_H

#include <stdint.h>

namespace meshwright::ptx {

inline int getThreadIndex() { return __nvvm_read_ptx_sreg_tid_x(); }
inline int getBlockCount() { return __nvvm_read_ptx_sreg_nctaid_x(); }
inline int getBlockIndex() { return __nvvm_read_ptx_sreg_ctaid_x(); }

// NOLINTNEXTLINE(bugprone-dynamic-static-initializers): no initializer.
extern "C" __attribute__((shared, aligned(1024))) char sharedMemory[];

/// Converts the generic `pointer` to a 32-bit shared memory address.
inline uint32_t getSharedAddress(void *pointer) {
  using Shared = char [[clang::address_space(3)]];
  return static_cast<uint32_t>(reinterpret_cast<uintptr_t>((Shared *)pointer));
}
inline uint32_t getSharedBase() { return getSharedAddress(sharedMemory); }

inline uint32_t shuffleIndex(uint32_t x, int lane) {
  return __nvvm_shfl_sync_idx_i32(~0U, x, lane, 31);
}
inline float shuffleXor(float x, int distance) {
  return __nvvm_shfl_sync_bfly_f32(~0U, x, distance, 31);
}
inline uint32_t shuffleXor(uint32_t x, int distance) {
  return __nvvm_shfl_sync_bfly_i32(~0U, x, distance, 31);
}
inline bool voteAny(bool x) { return __nvvm_vote_any_sync(~0U, x); }
inline float exp2(float x) { return __nvvm_ex2_approx_ftz_f(x); }
inline float reciprocal(float x) { return __nvvm_rcp_approx_ftz_f(x); }
inline float log2(float x) { return __nvvm_lg2_approx_ftz_f(x); }

inline float convertHalfToFloat(uint16_t bits) {
  if (HALF_TYPE[0] == 'b')
    return __builtin_bit_cast(float, uint32_t{bits} << 16);
  return __builtin_bit_cast(_Float16, bits);
}

/// Rounds two floats to half precision, and packs them into one register.
template <bool AppliesRelu>
uint32_t packHalves(float low, float high) {
  uint32_t packed = 0;
  // NOLINTNEXTLINE(bugprone-branch-clone): the asm strings differ.
  if (AppliesRelu)
    asm("cvt.rn.relu." HALF_TYPE "x2.f32 %0, %1, %2;"
        : "=r"(packed)
        : "f"(high), "f"(low));
  else
    asm("cvt.rn." HALF_TYPE "x2.f32 %0, %1, %2;"
        : "=r"(packed)
        : "f"(high), "f"(low));
  return packed;
}

/// Issues a `cp.async` of 16 bytes to shared memory, which writes zeros if
/// `isInBounds` is false.
inline void issueAsyncCopy(uint32_t destination, const void *source,
                           bool isInBounds) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination),
      "l"(source), "r"(isInBounds ? 16 : 0)
      : "memory");
}

template <typename Word>
void issueAsyncCopy(Word &destination, const Word &source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                   getSharedAddress(&destination)),
               "l"(&source)
               : "memory");
}

/// Waits for the `cp.async` copies of all threads of the block.
inline void waitForAsyncCopies() {
  asm volatile("cp.async.wait_all; bar.sync 0;" ::: "memory");
}

/// Loads four 8x8 matrices; each lane supplies the address of one `row`.
inline void loadMatrices(uint32_t (&x)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 "
               "{%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row));
}
inline void loadMatricesTransposed(uint32_t (&x)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 "
               "{%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(row));
}

inline void synchronizeWarp() {
  asm volatile("bar.warp.sync -1;" ::: "memory");
}
inline void synchronizeBlock() { asm volatile("bar.sync 0;" ::: "memory"); }

/// Computes `c += a * b` with the shape m16n8k16.
inline void issueMma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                     uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." HALF_TYPE "." HALF_TYPE
               ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

} // namespace meshwright::ptx

#endif // MESHWRIGHT_KERNELS_PTX_SM80_H
