#include <cstdint>
#include <cstring>

#include "loops/loops.h"
#include "loops/stream_line.h"

namespace distops::DISTOPS_ISA {
namespace {

// Copies the whole cache lines of `dst` with `copy_line`, and the ragged ends with memcpy.
template <class CopyLine>
inline void by_lines(char* dst, const char* src, size_t bytes, CopyLine copy_line) {
  size_t at = 0;
  if (bytes >= 4 * kLine) {
    at = -reinterpret_cast<uintptr_t>(dst) % kLine;
    if (at) std::memcpy(dst, src, kLine);
    for (; at + kLine <= bytes; at += kLine) copy_line(dst + at, src + at);
  }
  if (at < bytes) std::memcpy(dst + at, src + at, bytes - at);
}

}  // namespace

// The C library copies middle sizes with string instructions, which are slow on lines that another
// core holds.
void copy(char* dst, const char* src, size_t bytes) {
  by_lines(dst, src, bytes, [=](char* to, const char* from) {
    claim_ahead(dst, to - dst, bytes);
    std::memcpy(to, from, kLine);
  });
}

void stream(char* dst, const char* src, size_t bytes) {
  by_lines(dst, src, bytes, stream_line);
  finish_streaming();
}

}  // namespace distops::DISTOPS_ISA
