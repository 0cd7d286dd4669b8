// Memory for results. The kernel takes longer to supply fresh pages than a call takes to fill them,
// so a few large blocks that have been freed are kept. Any thread may call these.
#pragma once

#include <cstddef>

namespace distops::memory {

// For less, keeping a block would cost more than it saves.
constexpr size_t kLargeBytes = 64 << 10;

// Starts on a cache line. Null when there is no memory.
void* allocate(size_t bytes);
void release(void* data);
size_t size_of(void* data);

}  // namespace distops::memory
