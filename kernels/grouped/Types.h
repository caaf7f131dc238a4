// The element types of a variant of the grouped GEMM kernels. The macros A_TYPE
// and B_TYPE are HALF_TYPE, which is that of the result, or "e4m3" or "e5m2".

#ifndef MESHWRIGHT_KERNELS_GROUPED_TYPES_H
#define MESHWRIGHT_KERNELS_GROUPED_TYPES_H

namespace meshwright::grouped {

constexpr bool kIsFp8 = A_TYPE[0] == 'e';
/// The kernels copy 16-bit elements, which hold two FP8 values each.
constexpr int kValuesPerElement = kIsFp8 ? 2 : 1;

} // namespace meshwright::grouped

#endif // MESHWRIGHT_KERNELS_GROUPED_TYPES_H
