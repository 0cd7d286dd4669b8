#include "ranks.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <thread>

extern "C" void* __real_mmap(void*, size_t, int, int, int, off_t);
extern "C" int __real_munmap(void*, size_t);

namespace distops::checks {
namespace {

constexpr size_t kMappedBytes = size_t{1} << 30;  // more than any check lets the arena grow
char* arena_mapping;
alignas(kLargestPage) char region_mapping[4 << 20];

}  // namespace

// The sanitizer knows memory by its address, so all ranks must get one mapping.
extern "C" void* __wrap_mmap(void*, size_t bytes, int, int flags, int, off_t offset) {
  require(offset + bytes <= kMappedBytes, "an arena of bounded size");
  return flags & (MAP_ANONYMOUS | MAP_FIXED) ? region_mapping : arena_mapping + offset;
}

extern "C" int __wrap_munmap(void*, size_t) { return 0; }

// It would not see the kernel read the peer's memory.
extern "C" ssize_t __wrap_process_vm_readv(pid_t, const iovec* here, unsigned long,
                                           const iovec* there, unsigned long, unsigned long) {
  if (reads_allowed.fetch_sub(1, std::memory_order_relaxed) <= 0) return -1;
  std::memcpy(here->iov_base, there->iov_base, here->iov_len);
  return here->iov_len;
}

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  _exit(1);
}

void on_threads(int count, const std::function<void(int)>& work) {
  std::vector<std::thread> threads;
  for (int number = 0; number < count; ++number) threads.emplace_back(work, number);
  for (std::thread& thread : threads) thread.join();
}

void on_ranks(int size, const std::function<void(Channel&)>& work) {
  const int fd = memfd_create("arena", 0);
  require(ftruncate(fd, Arena::bytes(size)) == 0, "a file for the arena");
  arena_mapping = static_cast<char*>(
      __real_mmap(nullptr, kMappedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
  require(arena_mapping != MAP_FAILED, "a mapping of the arena");
  reads_allowed = INT_MAX;
  // Joining and leaving take a lock, which between threads would order the ranks' work.
  std::vector<std::unique_ptr<Channel>> channels;
  for (int rank = 0; rank < size; ++rank) {
    // As if the ranks' caches differed.
    channels.push_back(Channel::of_all(fd, rank, size, best_chunk_bytes() >> (rank + size) % 2));
    channels[rank]->oversubscribed = size > 2;
    channels[rank]->timeout = 60;
  }
  on_threads(size, [&](int rank) { work(*channels[rank]); });
  channels.clear();
  __real_munmap(arena_mapping, kMappedBytes);
  close(fd);
}

void barrier(Channel& channel) {
  Patient caller;
  Exchange nothing;
  require(channel.agree(nothing, caller) == Status::Ok, "a barrier");
}

void sometimes_pause(std::mt19937& random) {
  if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(random() % 4));
}

[[gnu::no_sanitize_thread]] Values values_of(uint32_t seed, size_t count) {
  Values values(count);
  uint32_t* const words = values.data();
  for (uint32_t at = 0; at < count; ++at)
    words[at] = (at + 1) * 2654435761u * (2 * seed + 1) + seed;
  return values;
}

Array::Array(size_t bytes, bool has_gaps) : memory_(has_gaps ? 2 * bytes : bytes) {
  piece_ = {memory_.data(), bytes};
  if (!has_gaps) return;
  constexpr intptr_t kRun = 1000;
  const intptr_t shape[] = {static_cast<intptr_t>(bytes) / kRun}, strides[] = {2 * kRun};
  scattered_.add(memory_.data(), kRun, shape, strides);
  scattered_.add(memory_.data() + shape[0] * strides[0], bytes % kRun, {}, {});
  piece_ = {nullptr, bytes, &scattered_};
}

void fill(const Piece& piece, const Values& values) {
  piece.write(reinterpret_cast<const char*>(values.data()));
}

bool holds(const Piece& piece, const uint32_t* values) {
  std::string packed(piece.bytes, 0);
  piece.read(packed.data());
  return packed == std::string_view(reinterpret_cast<const char*>(values), piece.bytes);
}

}  // namespace distops::checks
