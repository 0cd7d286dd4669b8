// The bytes that a transport moves, wherever they lie.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

#include "isa.h"
#include "transport/small_vector.h"

namespace distops {

struct Range {
  size_t at, bytes;
};

// The nth run of `width` bytes in `total`: shorter at the end, and empty past it.
constexpr Range nth_range(size_t total, size_t width, size_t n) {
  const size_t at = std::min(total, n * width);
  return {at, std::min(width, total - at)};
}

constexpr size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// The elements of several arrays of any strides, one after the other, each in C order.
class Scattered {
 public:
  void add(char* data, size_t itemsize, std::span<const intptr_t> shape,
           std::span<const intptr_t> strides);
  void add(char* data, size_t bytes) {
    if (bytes == 0) return;
    parts_.emplace_back(data, std::exchange(bytes_, bytes_ + bytes), bytes, bytes, 0u, 0u);
    ++runs_;
  }
  // All that has been added comes `count` times, each `stride` further on. Nothing may follow.
  void repeat(size_t count, intptr_t stride) {
    period_ = bytes_, stride_ = stride;
    bytes_ *= count, runs_ *= count;
  }
  size_t bytes() const { return bytes_; }
  void read(Range range, char* to) const;
  void stage(Range range, char* to) const;
  void write(Range range, const char* from) const;

 private:
  struct Dim {
    size_t length;
    intptr_t stride;
  };
  struct Part {
    char* data;
    size_t start, bytes;
    size_t run;        // contiguous bytes
    size_t dim, ndim;  // its place in `dims_`
  };
  template <bool kReads>
  void copy(Range range, char* packed) const;
  template <bool kReads>
  void copy(const Part& part, char* place, Range range, char* packed) const;

  SmallVector<Part, 16> parts_;
  SmallVector<Dim, 4> dims_;  // of each part's runs, the innermost first
  size_t bytes_ = 0, runs_ = 0, period_ = 0;
  intptr_t stride_ = 0;
};

// Contiguous and aligned at `data`, or else a range of `scattered`.
struct Piece {
  char* data = nullptr;
  size_t bytes = 0;
  const Scattered* scattered = nullptr;
  size_t offset = 0;
  void* owner = nullptr;  // the Python object that keeps `data` alive, if there is one

  bool is_contiguous() const { return !scattered; }

  // As much of the range as lies inside.
  Piece part(Range range) const {
    const size_t at = std::min(bytes, range.at), count = std::min(range.bytes, bytes - at);
    return scattered ? Piece{nullptr, count, scattered, offset + at}
                     : Piece{data + at, count, nullptr, 0, owner};
  }

  void read(char* to) const { scattered ? scattered->read({offset, bytes}, to) : copy(to, data); }
  // Reads into memory that another core may hold.
  void stage(char* to) const { scattered ? scattered->stage({offset, bytes}, to) : copy(to, data); }
  void write(const char* from) const {
    scattered ? scattered->write({offset, bytes}, from) : copy(data, from);
  }

  // The bytes where they lie, or else packed into scratch().
  const char* view() const;
  // Copies as many bytes as this has. `source` is this very memory, or apart from it.
  void fill_from(const Piece& source) const;

 private:
  void copy(char* to, const char* from) const {
    bytes == 8 ? void(std::memcpy(to, from, 8)) : loops().copy(to, from, bytes);
  }
};

// The calling thread's room for packing. Its contents last until the next wait.
constexpr size_t kScratchBytes = 1 << 20;
char* scratch();

}  // namespace distops
