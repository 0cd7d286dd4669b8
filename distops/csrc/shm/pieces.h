#pragma once

#include <algorithm>
#include <cstddef>

namespace distops::shm {

struct Range {
  size_t at, bytes;
};

// The nth run of `width` bytes in `total`: shorter at the end, and empty past it.
constexpr Range nth_range(size_t total, size_t width, size_t n) {
  const size_t at = std::min(total, n * width);
  return {at, std::min(width, total - at)};
}

}  // namespace distops::shm
