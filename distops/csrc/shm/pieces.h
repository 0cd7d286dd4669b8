#pragma once

#include <algorithm>
#include <cstddef>

namespace distops::shm {

struct Range {
  size_t at, bytes;
};

struct Piece {
  char* data = nullptr;
  size_t bytes = 0;

  // As much of the range as lies inside.
  Piece part(Range range) const {
    const size_t at = std::min(bytes, range.at);
    return {data + at, std::min(range.bytes, bytes - at)};
  }
};

// The nth run of `width` bytes in `total`: shorter at the end, and empty past it.
constexpr Range nth_range(size_t total, size_t width, size_t n) {
  const size_t at = std::min(total, n * width);
  return {at, std::min(width, total - at)};
}

}  // namespace distops::shm
