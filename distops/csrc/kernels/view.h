// An array in any layout, as the kernels see it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "dtypes.h"

namespace distops {

constexpr int kMaxDims = 64;

struct View {
  char* data;
  DType dtype;
  std::span<const intptr_t> shape, strides;  // strides in bytes
  bool swapped;                              // in the other byte order
  bool aligned;

  int ndim() const { return static_cast<int>(shape.size()); }
  bool loops_can_use_it() const { return aligned && !swapped; }

  size_t size() const {
    size_t size = 1;
    for (intptr_t length : shape) size *= length;
    return size;
  }

  // Whether the spans of memory meet, which they can without sharing an element.
  bool may_overlap(const View& other) const {
    return edge(-1) < other.edge(1) && other.edge(-1) < edge(1);
  }

 private:
  const char* edge(int side) const {
    const char* at = side > 0 ? data + itemsize(dtype) : data;
    for (int dim = 0; dim < ndim(); ++dim) {
      if (strides[dim] * side > 0 && shape[dim] > 0) at += strides[dim] * (shape[dim] - 1);
    }
    return at;
  }
};

// Copies `count` elements between any strides and alignments, reversing their bytes if `swap`.
// This is how a tile of an awkward operand reaches the contiguous loops, and leaves them.
void copy_strided(char* dst, intptr_t dst_stride, const char* src, intptr_t src_stride,
                  size_t count, DType dtype, bool swap);

}  // namespace distops
