#include "transport/memory.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <mutex>

#include "transport/transport.h"

namespace distops::memory {
namespace {

// The most that a process keeps. docs/collectives.md states both.
constexpr size_t kKeptBytes = 128 << 20, kKeptBlocks = 8;
constexpr size_t kAlignment = 64;
constexpr size_t kHugeBytes = 4 << 20;  // from which NumPy asks for huge pages too

// Stands just before the data.
struct Prefix {
  void* block;
  size_t bytes, capacity;

  static Prefix& of(void* data) { return static_cast<Prefix*>(data)[-1]; }
};
constexpr size_t kPadding = sizeof(Prefix) + kAlignment;

// The oldest first.
class Kept {
 public:
  // The newest that fits closely, which is the likeliest to be in a cache.
  void* take(size_t bytes) {
    for (size_t i = count_; i-- > 0;) {
      const size_t capacity = Prefix::of(data_[i]).capacity;
      if (bytes <= capacity && capacity - bytes <= bytes / 2) return remove(i);
    }
    return nullptr;
  }

  void add(void* data) {
    const size_t bytes = Prefix::of(data).capacity;
    while (count_ == kKeptBlocks || bytes_ + bytes > kKeptBytes) {
      std::free(Prefix::of(remove(0)).block);
    }
    data_[count_++] = data;
    bytes_ += bytes;
  }

 private:
  void* remove(size_t i) {
    void* const data = data_[i];
    std::copy(data_ + i + 1, data_ + count_--, data_ + i);
    bytes_ -= Prefix::of(data).capacity;
    return data;
  }

  void* data_[kKeptBlocks];
  size_t count_ = 0, bytes_ = 0;
} kept;

std::mutex mutex;
const int survives_forks =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

void* fresh(size_t bytes) {
  void* const block = bytes < SIZE_MAX - kPadding ? std::malloc(bytes + kPadding) : nullptr;
  if (!block) return nullptr;
  const uintptr_t address = (reinterpret_cast<uintptr_t>(block) + kPadding) & -kAlignment;
  if (bytes >= kHugeBytes) {
    const size_t page = getpagesize();
    madvise(reinterpret_cast<void*>(round_up(address, page)), bytes - page, MADV_HUGEPAGE);
  }
  void* const data = reinterpret_cast<void*>(address);
  Prefix::of(data) = {block, bytes, bytes};
  return data;
}

}  // namespace

void* allocate(size_t bytes) {
  if (bytes >= kLargeBytes) {
    const std::lock_guard lock(mutex);
    if (void* const data = kept.take(bytes)) {
      Prefix::of(data).bytes = bytes;
      return data;
    }
  }
  return fresh(bytes);
}

void release(void* data) {
  const Prefix prefix = Prefix::of(data);
  if (prefix.capacity < kLargeBytes || prefix.capacity > kKeptBytes) return std::free(prefix.block);
  const std::lock_guard lock(mutex);
  kept.add(data);
}

size_t size_of(void* data) { return Prefix::of(data).bytes; }

}  // namespace distops::memory

distops::Block distops::Transport::allocate(size_t bytes, Caller&) {
  char* const data = static_cast<char*>(memory::allocate(bytes));
  if (!data) throw std::bad_alloc();
  return {{data, memory::release}, {data, bytes}};
}
