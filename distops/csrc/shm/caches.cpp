#include "shm/caches.h"

#include <sched.h>

#include <fstream>
#include <string>

namespace distops::shm {
namespace {

// The C library knows no sizes on ARM, and on AMD adds up last-level caches that a core cannot use.
Caches ask_the_kernel() {
  Caches found{1 << 20, 32 << 20};  // a server's, for virtual machines that do not tell
  const std::string folder = "/sys/devices/system/cpu/cpu" + std::to_string(sched_getcpu());
  for (int index = 0;; ++index) {
    const std::string cache = folder + "/cache/index" + std::to_string(index);
    size_t level = 0, kibibytes = 0;
    std::ifstream(cache + "/level") >> level;
    std::ifstream(cache + "/size") >> kibibytes;
    if (kibibytes == 0) return found;
    if (level == 2) found.second_level = kibibytes << 10;
    if (level >= 2) found.last_level = kibibytes << 10;
  }
}

}  // namespace

const Caches& caches() {
  static const Caches sizes = ask_the_kernel();
  return sizes;
}

}  // namespace distops::shm
