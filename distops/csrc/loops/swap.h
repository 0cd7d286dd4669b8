// The loops that empty staging of which this rank is the only reader, and refill it for the reply.
#pragma once

#include "isa.h"

namespace distops {

struct Swap {
  char* staged;
  char* dst;
  size_t incoming;  // bytes
  const char* refill;
  size_t outgoing;
  bool streams;  // `dst` is written past the caches
};

struct SwapLoops {
  void (*move)(const Swap&);
  // Delivers the fold of `first` and `second`, one of which is the staging.
  void (*fold)(const Swap&, Fold, const char* first, const char* second);
  // Spoils staged bytes that this rank alone has read, to make their next writing faster.
  void (*take_over)(char* staged, size_t bytes);
};

DISTOPS_DECLARE_LOOPS(SwapLoops, kSwapLoops, swap_loops)

}  // namespace distops
