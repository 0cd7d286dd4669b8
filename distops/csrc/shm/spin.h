// The first part of every wait, before a rank goes to sleep on a futex.
#pragma once

#include <sched.h>

#include "transport/futex.h"
#include "transport/transport.h"

namespace distops::shm {

// A wake-up costs tens of microseconds, so a rank with a core of its own polls for much longer.
constexpr std::chrono::milliseconds kPollFor{1};
// After this it yields between polls, in case the peer is queued on the same core. In mid-call
// a chunk's work takes about as long, and a busy thread would keep the core for milliseconds.
constexpr std::chrono::microseconds kYieldAfter{20}, kYieldInMidCallAfter{300};
constexpr int kPollsPerClockReading = 32;
// On an oversubscribed host, handing the core to the next rank is cheaper than sleeping and being
// woken.
constexpr int kOversubscribedYields = 16;

inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

// Begins to take a line from the cores that have read it.
inline void claim(const void* line) {
#ifdef __x86_64__
  asm volatile("prefetchw %a0" : : "p"(line));  // the builtin needs a flag for it
#else
  __builtin_prefetch(line, 1);
#endif
}

// Returns whether `ready` came true before it was time to sleep.
template <class Ready>
bool spin(bool oversubscribed, Caller& caller, Ready ready,
          std::chrono::microseconds yields_after = kYieldAfter) {
  if (oversubscribed) {
    for (int turn = 0; turn < kOversubscribedYields; ++turn) {
      if (ready()) return true;
      caller.before_long_work();
      sched_yield();
    }
    return false;
  }
  const auto poll = [&] {
    for (int turn = 0; turn < kPollsPerClockReading; ++turn) {
      if (ready()) return true;
      relax();
    }
    return false;
  };
  if (poll()) return true;
  caller.before_long_work();
  const Clock::time_point start = Clock::now();
  while (!poll()) {
    const Clock::duration waited = Clock::now() - start;
    if (waited > kPollFor) return false;
    if (waited > yields_after) sched_yield();
  }
  return true;
}

}  // namespace distops::shm
