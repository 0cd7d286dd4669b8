#include "transport/piece.h"

#include <cstring>

namespace distops {
namespace {

constexpr size_t kLongRunBytes = 1 << 10;
constexpr size_t kBlockBytes = 16 << 10;  // stays in the first cache

template <bool kReads>
void copy_run(char* packed, char* place, size_t bytes) {
  char *const to = kReads ? packed : place, *const from = kReads ? place : packed;
  bytes < kLongRunBytes ? void(std::memcpy(to, from, bytes)) : loops().copy(to, from, bytes);
}

template <bool kReads, size_t kRun>
void copy_fixed_runs(char* packed, char* place, intptr_t stride, size_t count) {
  // Every other element, as in the real parts of complex numbers, is read with vectors.
  if (kReads && kRun <= 8 && stride == 2 * kRun) {
    const char* __restrict const from = place;
    for (size_t i = 0; i < count; ++i) std::memcpy(packed + i * kRun, from + 2 * i * kRun, kRun);
    return;
  }
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) {
    copy_run<kReads>(packed + i * kRun, place + static_cast<intptr_t>(i) * stride, kRun);
  }
}

template <bool kReads>
void copy_runs(char* packed, char* place, intptr_t stride, size_t count, size_t run) {
  switch (run) {
    case 1:
      return copy_fixed_runs<kReads, 1>(packed, place, stride, count);
    case 2:
      return copy_fixed_runs<kReads, 2>(packed, place, stride, count);
    case 4:
      return copy_fixed_runs<kReads, 4>(packed, place, stride, count);
    case 8:
      return copy_fixed_runs<kReads, 8>(packed, place, stride, count);
    case 16:
      return copy_fixed_runs<kReads, 16>(packed, place, stride, count);
    case 32:
      return copy_fixed_runs<kReads, 32>(packed, place, stride, count);
    case 64:
      return copy_fixed_runs<kReads, 64>(packed, place, stride, count);
  }
  for (size_t i = 0; i < count; ++i) {
    copy_run<kReads>(packed + i * run, place + static_cast<intptr_t>(i) * stride, run);
  }
}

}  // namespace

void Scattered::add(char* data, size_t itemsize, std::span<const intptr_t> shape,
                    std::span<const intptr_t> strides) {
  size_t bytes = itemsize;
  for (intptr_t length : shape) bytes *= length;
  if (bytes == 0) return;
  add(data, bytes);
  Part& part = parts_.back();
  part.run = itemsize, part.dim = dims_.size();
  for (size_t dim = shape.size(); dim-- > 0;) {
    const size_t length = shape[dim];
    if (length == 1) continue;
    if (!part.ndim && strides[dim] == static_cast<intptr_t>(part.run)) {
      part.run *= length;
    } else if (part.ndim &&
               strides[dim] == dims_.back().stride * static_cast<intptr_t>(dims_.back().length)) {
      dims_.back().length *= length;
    } else {
      dims_.push_back({length, strides[dim]});
      ++part.ndim;
    }
  }
  runs_ += bytes / part.run - 1;
}

void Scattered::read(Range range, char* to) const { copy<true>(range, to); }

// Each run would wait for its own lines, so short ones are put together at home first.
void Scattered::stage(Range range, char* to) const {
  const size_t short_run = has_fast_strings ? kBlockBytes / 2 : 256;  // a string waits for none
  if (range.bytes < kLongRunBytes || bytes_ >= runs_ * short_run) return read(range, to);
  alignas(64) char block[kBlockBytes];
  for (size_t at = 0; at < range.bytes; at += kBlockBytes) {
    const size_t bytes = std::min(kBlockBytes, range.bytes - at);
    read({range.at + at, bytes}, block);
    loops().copy(to + at, block, bytes);
  }
}

void Scattered::write(Range range, const char* from) const {
  copy<false>(range, const_cast<char*>(from));
}

template <bool kReads>
void Scattered::copy(Range range, char* packed) const {
  if (range.bytes == 0) return;
  intptr_t shift = 0;
  if (period_) shift = static_cast<intptr_t>(range.at / period_) * stride_, range.at %= period_;
  const Part* part = std::ranges::upper_bound(parts_, range.at, {}, &Part::start) - 1;
  for (size_t at = range.at - part->start; range.bytes; at = 0, ++part) {
    if (part == parts_.end()) part = parts_.begin(), shift += stride_;
    const size_t bytes = std::min(range.bytes, part->bytes - at);
    copy<kReads>(*part, part->data + shift, {at, bytes}, packed);
    packed += bytes, range.bytes -= bytes;
  }
}

template <bool kReads>
void Scattered::copy(const Part& part, char* place, Range range, char* packed) const {
  if (part.ndim == 0) return copy_run<kReads>(packed, place + range.at, range.bytes);
  const size_t run = part.run, ndim = part.ndim;
  const Dim* const dims = &dims_[part.dim];
  SmallVector<size_t, 4> index(ndim);
  for (size_t dim = 0, rest = range.at / run; rest; rest /= dims[dim++].length) {
    index[dim] = rest % dims[dim].length;
    place += static_cast<intptr_t>(index[dim]) * dims[dim].stride;
  }
  // A range may begin and end inside a run.
  for (size_t skip = range.at % run;; skip = 0) {
    size_t count = skip ? 0 : std::min(dims[0].length - index[0], range.bytes / run);
    size_t bytes = count * run;
    if (count) {
      copy_runs<kReads>(packed, place, dims[0].stride, count, run);
    } else {
      count = 1, bytes = std::min(run - skip, range.bytes);
      copy_run<kReads>(packed, place + skip, bytes);
    }
    packed += bytes, range.bytes -= bytes;
    if (range.bytes == 0) return;
    for (size_t dim = 0;; ++dim, count = 1) {
      const auto [length, stride] = dims[dim];
      if (index[dim] + count < length) {
        index[dim] += count, place += static_cast<intptr_t>(count) * stride;
        break;
      }
      place -= static_cast<intptr_t>(index[dim]) * stride;
      index[dim] = 0;
    }
  }
}

const char* Piece::view() const {
  if (is_contiguous()) return data;
  read(scratch());
  return scratch();
}

void Piece::fill_from(const Piece& source) const {
  if (source.is_contiguous()) {
    if (source.data != data) write(source.data);
  } else if (is_contiguous()) {
    source.part({0, bytes}).read(data);
  } else {
    for (size_t at = 0; at < bytes; at += kBlockBytes) {
      const Piece block = part({at, kBlockBytes});
      block.write(source.part({at, block.bytes}).view());
    }
  }
}

char* scratch() {
  struct alignas(64) Room {
    char bytes[kScratchBytes];
  };
  thread_local const std::unique_ptr<Room> room(new Room);
  return room->bytes;
}

}  // namespace distops
