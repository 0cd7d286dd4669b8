#include "kernels/view.h"

#include <algorithm>
#include <cstring>

namespace distops {
namespace {

template <intptr_t kBytes>
void copy_items(char* dst, intptr_t dst_stride, const char* src, intptr_t src_stride,
                size_t count) {
  if (dst_stride == kBytes && src_stride == kBytes) {
    std::memcpy(dst, src, count * kBytes);
    return;
  }
#pragma GCC unroll 4
  for (intptr_t i = 0; i < static_cast<intptr_t>(count); ++i) {
    std::memcpy(dst + i * dst_stride, src + i * src_stride, kBytes);
  }
}

}  // namespace

void copy_strided(char* dst, intptr_t dst_stride, const char* src, intptr_t src_stride,
                  size_t count, DType dtype, bool swap) {
  const unsigned bytes = itemsize(dtype);
  const auto copy = bytes == 1   ? copy_items<1>
                    : bytes == 2 ? copy_items<2>
                    : bytes == 4 ? copy_items<4>
                    : bytes == 8 ? copy_items<8>
                                 : copy_items<16>;
  copy(dst, dst_stride, src, src_stride, count);
  if (!swap) return;
  const unsigned part = dtype >= DType::Complex64 ? bytes / 2 : bytes;
  for (intptr_t i = 0; i < static_cast<intptr_t>(count); ++i) {
    char* const item = dst + i * dst_stride;
    for (unsigned at = 0; at < bytes; at += part) std::reverse(item + at, item + at + part);
  }
}

}  // namespace distops
