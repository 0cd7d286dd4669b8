// The loops that empty a tray of what the peer sent, and refill it with what goes back.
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
};

DISTOPS_DECLARE_LOOPS(TradeLoops, kTradeLoops, trade_loops)

}  // namespace distops
