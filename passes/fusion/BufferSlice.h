// Describes the elements of a buffer that store a tensor value.

#ifndef MESHWRIGHT_PASSES_FUSION_BUFFERSLICE_H
#define MESHWRIGHT_PASSES_FUSION_BUFFERSLICE_H

#include "dialects/exec/Exec.h"

#include <optional>

namespace meshwright {

/// Element `i` of the value is stored at `buffer[indexMap(i) + shift]`.
struct BufferSlice {
  mlir::Value buffer;
  exec::StridedIndexMap indexMap;
  /// The part of the offset that depends on the rank or the micro-batch. Its
  /// constant term is 0.
  exec::RankDependentInt shift;

  /// Returns the slice whose element `i` is element `inner(i) + innerShift` of
  /// this slice, or `nullopt` if no strided map and shift can express it.
  std::optional<BufferSlice>
  getSubslice(const exec::StridedIndexMap &inner,
              const exec::RankDependentInt &innerShift = {}) const;
  std::optional<BufferSlice> getSubslice(exec::BufferAccessAttr inner) const;

  exec::BufferAccessAttr getBufferAccess() const {
    return exec::createBufferAccess(buffer.getContext(), indexMap, shift);
  }

  bool operator==(const BufferSlice &) const = default;
};

} // namespace meshwright

#endif // MESHWRIGHT_PASSES_FUSION_BUFFERSLICE_H
