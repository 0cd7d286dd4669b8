#include <algorithm>
#include <cstdint>
#include <cstring>

#include "loops/loops.h"
#include "loops/stream_line.h"
#include "loops/strings.h"

namespace distops::DISTOPS_ISA {
namespace {

constexpr size_t kLeastStringBytes = 1 << 10;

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

inline void move_string([[maybe_unused]] char* dst, [[maybe_unused]] const char* src,
                        [[maybe_unused]] size_t bytes) {
#ifdef __x86_64__
  asm volatile("rep movsb" : "+D"(dst), "+S"(src), "+c"(bytes) : : "memory");
#endif
}

// The instruction fetches every line after all if `dst` is just ahead of `src` in its page. Such
// bytes go by way of the first cache.
void copy_string(char* dst, const char* src, size_t bytes) {
  constexpr size_t kPage = 4096, kBlock = 2 * kPage;
  const auto address = [](const char* at) { return reinterpret_cast<uintptr_t>(at); };
  if ((address(dst) - address(src) - 1) % kPage >= kLine - 1) return move_string(dst, src, bytes);
  char room[kBlock + kPage];
  char* const halfway = room + (address(dst) + kPage / 2 - address(room)) % kPage;
  for (size_t at = 0; at < bytes; at += kBlock) {
    move_string(halfway, src + at, std::min(kBlock, bytes - at));
    move_string(dst + at, halfway, std::min(kBlock, bytes - at));
  }
}

}  // namespace

// The C library chooses between strings and vectors for memory that no other core holds.
void copy(char* dst, const char* src, size_t bytes) {
  if (bytes >= kLeastStringBytes && uses_strings()) return copy_string(dst, src, bytes);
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
