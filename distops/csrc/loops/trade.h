// The loops that empty staging of which this rank is the only reader, and refill it for the reply.
#pragma once

#include "isa.h"

namespace distops {

struct Trade {
  char* tray;
  char* dst;
  size_t incoming;  // bytes
  const char* refill;
  size_t outgoing;
  bool streams;  // `dst` is written past the caches
};

struct TradeLoops {
  void (*move)(const Trade&);
  // Delivers the fold of `first` and `second`, one of which is the tray.
  void (*fold)(const Trade&, Fold, const char* first, const char* second);
  // Spoils staged bytes that this rank alone has read, to make their next writing faster.
  void (*take_over)(char* staged, size_t bytes);
};

DISTOPS_DECLARE_LOOPS(TradeLoops, kTradeLoops, trade_loops)

}  // namespace distops
