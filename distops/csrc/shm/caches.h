// The sizes of the caches of the core that this process started on.
#pragma once

#include <cstddef>

namespace distops::shm {

struct Caches {
  size_t second_level, last_level;  // bytes
};

const Caches& caches();

}  // namespace distops::shm
