#include "loops/trade.h"

#include <algorithm>
#include <cstdint>

#include "loops/loops.h"
#include "loops/stream_line.h"

namespace distops::DISTOPS_ISA {
namespace {

// A line that this core has only read stays with its writer as well, and is then several times
// slower to write again than one that has changed hands.
inline void take_over(char* line) { *line = 0; }

void take_over_all(char* staged, size_t bytes) {
  for (size_t at = 0; at + kLine <= bytes; at += kLine) take_over(staged + at);
}

void refill_from(const Trade& trade, size_t at) {
  if (at < trade.outgoing) copy(trade.tray + at, trade.refill + at, trade.outgoing - at);
}

// Trades the bytes before the first whole line of `dst`, and returns how many those were.
size_t align(const Trade& trade) {
  const size_t bytes = std::min(-reinterpret_cast<uintptr_t>(trade.dst) % kLine, trade.incoming);
  if (bytes) std::memcpy(trade.dst, trade.tray, bytes);
  if (trade.outgoing) std::memcpy(trade.tray, trade.refill, std::min(bytes, trade.outgoing));
  return bytes;
}

void move_from(const Trade& trade, size_t at) {
  const auto [tray, dst, incoming, refill, outgoing, streams] = trade;
  for (; at + kLine <= std::min(incoming, outgoing); at += kLine) {
    std::memcpy(dst + at, tray + at, kLine);
    std::memcpy(tray + at, refill + at, kLine);
  }
  const size_t refilled = at;
  for (; at + kLine <= incoming; at += kLine) {
    std::memcpy(dst + at, tray + at, kLine);
    take_over(tray + at);
  }
  if (at < incoming) std::memcpy(dst + at, tray + at, incoming - at);
  refill_from(trade, refilled);
}

// `prepare` gets each block of the tray before it is delivered. Blocks are short, so that reading
// the peer's lines, reading memory and writing it all overlap.
template <class Prepare>
void stream_blocks(const Trade& trade, Prepare prepare) {
  constexpr size_t kBlock = 512;
  const auto [tray, dst, incoming, refill, outgoing, streams] = trade;
  size_t done = 0;
  for (size_t at = 0; at < incoming; at += kBlock) {
    const size_t bytes = std::min(kBlock, incoming - at);
    prepare(at, bytes);
    if (at == 0) done = align(trade);
    for (; done + kLine <= std::min(at + bytes, outgoing); done += kLine) {
      stream_line(dst + done, tray + done);
      std::memcpy(tray + done, refill + done, kLine);
    }
  }
  finish_streaming();
  move_from(trade, done);
}

void move(const Trade& trade) {
  if (trade.streams) return stream_blocks(trade, [](size_t, size_t) {});
  move_from(trade, trade.incoming >= 4 * kLine ? align(trade) : 0);
}

void fold(const Trade& trade, Fold fold, const char* first, const char* second) {
  const auto fold_into = [=](char* dst, size_t at, size_t bytes) {
    const char* const sources[] = {first + at, second + at};
    fold(sources, 2, dst + at, nullptr, bytes);
  };
  if (trade.streams) {
    return stream_blocks(trade, [&](size_t at, size_t bytes) { fold_into(trade.tray, at, bytes); });
  }
  fold_into(trade.dst, 0, trade.incoming);
  if (trade.outgoing < trade.incoming) {
    take_over_all(trade.tray + trade.outgoing, trade.incoming - trade.outgoing);
  }
  refill_from(trade, 0);
}

}  // namespace

extern const TradeLoops kTradeLoops{.move = move, .fold = fold, .take_over = take_over_all};

}  // namespace distops::DISTOPS_ISA
