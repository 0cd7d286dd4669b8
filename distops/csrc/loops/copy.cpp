#include <cstring>

#include "loops/loops.h"

namespace distops::DISTOPS_ISA {

// The C library copies middle sizes with string instructions, which are slow on lines that another
// core holds.
void copy(char* dst, const char* src, size_t bytes) {
  constexpr size_t kBlock = 256;
  size_t at = 0;
  for (; at + kBlock <= bytes; at += kBlock) {
    for (size_t line = 0; line < kBlock; line += 64)
      std::memcpy(dst + at + line, src + at + line, 64);
  }
  if (at < bytes) std::memcpy(dst + at, src + at, bytes - at);
}

}  // namespace distops::DISTOPS_ISA
