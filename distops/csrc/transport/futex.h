// Sleeping on a word, which may lie in shared memory.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>

namespace distops {

using Clock = std::chrono::steady_clock;

// How often a sleeper looks for dead peers, signals and the deadline.
constexpr std::chrono::milliseconds kTick{20};

// Returns at once unless `word` holds `value`, and early on a signal.
inline void sleep_on(std::atomic<uint32_t>& word, uint32_t value,
                     std::chrono::nanoseconds most = kTick) {
  const timespec span{most.count() / 1'000'000'000, most.count() % 1'000'000'000};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &span, nullptr, 0);
}

inline void wake_all(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Good to a few milliseconds, and a quarter of the cost of the exact clock.
inline double coarse_seconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

}  // namespace distops
