#include "loops/swap.h"

#include <algorithm>
#include <cstdint>

#include "loops/loops.h"
#include "loops/stream_line.h"
#include "loops/strings.h"

namespace distops::DISTOPS_ISA {
namespace {

// A line that this core has only read stays with its writer as well, and is then several times
// slower to write again than one that has changed hands.
inline void take_over(char* line) { *line = 0; }

void take_over_all(char* staged, size_t bytes) {
  if (uses_strings()) return;
  for (size_t at = 0; at + kLine <= bytes; at += kLine) take_over(staged + at);
}

void refill_from(const Swap& swap, size_t at) {
  if (at < swap.outgoing) copy(swap.staged + at, swap.refill + at, swap.outgoing - at);
}

// Swaps the bytes before the first whole line of `dst`, and returns how many those were.
size_t align(const Swap& swap) {
  const size_t bytes = std::min(-reinterpret_cast<uintptr_t>(swap.dst) % kLine, swap.incoming);
  if (bytes) std::memcpy(swap.dst, swap.staged, bytes);
  if (swap.outgoing) std::memcpy(swap.staged, swap.refill, std::min(bytes, swap.outgoing));
  return bytes;
}

void move_from(const Swap& swap, size_t at) {
  const auto [staged, dst, incoming, refill, outgoing, streams] = swap;
  for (; at + kLine <= std::min(incoming, outgoing); at += kLine) {
    std::memcpy(dst + at, staged + at, kLine);
    std::memcpy(staged + at, refill + at, kLine);
  }
  const size_t refilled = at;
  for (; at + kLine <= incoming; at += kLine) {
    std::memcpy(dst + at, staged + at, kLine);
    take_over(staged + at);
  }
  if (at < incoming) std::memcpy(dst + at, staged + at, incoming - at);
  refill_from(swap, refilled);
}

// `prepare` gets each block of the staging before it is delivered. Blocks are short, so that
// reading the peer's lines, reading memory and writing it all overlap.
template <class Prepare>
void stream_blocks(const Swap& swap, Prepare prepare) {
  constexpr size_t kBlock = 512;
  const auto [staged, dst, incoming, refill, outgoing, streams] = swap;
  size_t done = 0;
  for (size_t at = 0; at < incoming; at += kBlock) {
    const size_t bytes = std::min(kBlock, incoming - at);
    prepare(at, bytes);
    if (at == 0) done = align(swap);
    for (; done + kLine <= std::min(at + bytes, outgoing); done += kLine) {
      stream_line(dst + done, staged + done);
      std::memcpy(staged + done, refill + done, kLine);
    }
  }
  finish_streaming();
  move_from(swap, done);
}

void move(const Swap& swap) {
  if (swap.streams && swap.outgoing == 0) {
    stream(swap.dst, swap.staged, swap.incoming);
    return take_over_all(swap.staged, swap.incoming);
  }
  if (swap.streams) return stream_blocks(swap, [](size_t, size_t) {});
  if (!uses_strings()) return move_from(swap, swap.incoming >= 4 * kLine ? align(swap) : 0);
  copy(swap.dst, swap.staged, swap.incoming);
  refill_from(swap, 0);
}

void fold(const Swap& swap, Fold fold, const char* first, const char* second) {
  const auto fold_into = [=](char* dst, size_t at, size_t bytes) {
    const char* const sources[] = {first + at, second + at};
    fold(sources, 2, dst + at, nullptr, bytes);
  };
  if (swap.streams) {
    return stream_blocks(swap, [&](size_t at, size_t bytes) { fold_into(swap.staged, at, bytes); });
  }
  fold_into(swap.dst, 0, swap.incoming);
  if (swap.outgoing < swap.incoming) {
    take_over_all(swap.staged + swap.outgoing, swap.incoming - swap.outgoing);
  }
  refill_from(swap, 0);
}

}  // namespace

extern const SwapLoops kSwapLoops{.move = move, .fold = fold, .take_over = take_over_all};

}  // namespace distops::DISTOPS_ISA
