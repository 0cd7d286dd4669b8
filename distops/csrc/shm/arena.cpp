#include "shm/arena.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cstring>
#include <random>
#include <system_error>

namespace distops::shm {
namespace {

// Closed groups whose mappings are kept, since mapping again costs more than all else in a split.
constexpr size_t kRecentMappings = 8;

[[noreturn]] void fail(const char* what) {
  throw std::system_error(errno, std::generic_category(), what);
}

int* duplicate(int fd) {
  const int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) fail("keeping the shared segment");
  return new int(copy);
}

void close_and_delete(int* fd) {
  close(*fd);
  delete fd;
}

}  // namespace

size_t Arena::records_bytes(int processes) {
  return round_up(kLinePair + processes * sizeof(Process), kLargestPage);
}

size_t Arena::bytes(int processes) { return records_bytes(processes) + Segment::bytes(processes); }

Arena::Arena(int fd, int process, int processes, size_t chunk_bytes)
    : process_(process),
      processes_(processes),
      fd_(duplicate(fd), close_and_delete),
      records_(map(0, records_bytes(processes))),
      is_verified_(processes) {
  size_t unset = 0;
  header().chunk_bytes.compare_exchange_strong(unset, chunk_bytes);
  std::random_device random;
  Process& own = record(process);
  own.pid = getpid();
  own.token = token_ = uint64_t{random()} << 32 | random();
  own.token_address = reinterpret_cast<uint64_t>(&token_);
  own.liveness.attach();
}

Arena::~Arena() {
  if (!inherited_by_fork()) record(process_).liveness.close();
}

std::shared_ptr<char> Arena::map(size_t offset, size_t bytes) const {
  void* const base = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *fd_, offset);
  if (base == MAP_FAILED) fail("mapping the shared segment");
  return {static_cast<char*>(base), [bytes](char* mapped) { munmap(mapped, bytes); }};
}

Arena::Mapping Arena::first_segment() {
  const std::lock_guard lock(mutex_);
  const Mapping mapping = mapping_at(records_bytes(processes_), processes_);
  uint32_t unset = 0;
  Segment(mapping.base.get(), processes_)
      .header()
      .users.compare_exchange_strong(unset, processes_ + 1);
  return mapping;
}

Arena::Mapping Arena::mapping_at(size_t offset, int size) {
  const auto known = std::ranges::find(recent_, offset, &Mapping::offset);
  if (known == recent_.end()) return {offset, size, map(offset, Segment::bytes(size))};
  const Mapping mapping = *known;
  recent_.erase(known);
  return mapping;
}

Arena::Mapping Arena::blank_segment(int size) {
  // Some member may keep a segment for good, so each is tried in turn, and only a few each time.
  std::deque<size_t>& offsets = reclaimable_[size];
  for (size_t tries = std::min<size_t>(offsets.size(), 4); tries--;) {
    const Mapping mapping = mapping_at(offsets.front(), size);
    offsets.pop_front();
    if (Segment(mapping.base.get(), size).header().users == 0) return mapping;
    offsets.push_back(mapping.offset);
    recent_.push_back(mapping);
  }
  const size_t bytes = Segment::bytes(size);
  const size_t offset = Arena::bytes(processes_) + header().grown.fetch_add(bytes);
  // Unlike ftruncate, this cannot shorten a file that another process has just lengthened.
  if (pwrite(*fd_, "", 1, offset + bytes - 1) < 0) fail("lengthening the shared segment");
  return mapping_at(offset, size);
}

std::optional<Arena::Mapping> Arena::offer(uint64_t key, int size) {
  const std::lock_guard lock(mutex_);
  for (Offer& offer : record(process_).offers) {
    if (offer.key) continue;
    const Mapping mapping = blank_segment(size);
    SegmentHeader& header = Segment(mapping.base.get(), size).header();
    header.maker = process_ + 1;
    header.users = size + 1;
    offer.offset = mapping.offset;
    offer.key = key | 1;
    return mapping;
  }
  return std::nullopt;
}

void Arena::withdraw(uint64_t key) {
  for (Offer& offer : record(process_).offers) {
    if (offer.key == (key | 1)) offer.key = 0;
  }
}

std::optional<Arena::Mapping> Arena::find(int process, uint64_t key, int size) {
  for (Offer& offer : record(process).offers) {
    if (offer.key != (key | 1)) continue;
    const size_t offset = offer.offset;
    if (offer.key != (key | 1)) break;  // that offset may be a later offer's
    const std::lock_guard lock(mutex_);
    return mapping_at(offset, size);
  }
  return std::nullopt;
}

void Arena::release(const Mapping& mapping) {
  if (inherited_by_fork()) return;
  SegmentHeader& header = Segment(mapping.base.get(), mapping.size).header();
  const bool is_own = header.maker == process_ + 1;
  if (header.users.fetch_sub(1) == 2) {
    const size_t staging = Segment::staging_offset(mapping.size);
    // If its rings kept old messages, it would have to stay out of use.
    if (fallocate(*fd_, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, mapping.offset + staging,
                  Segment::bytes(mapping.size) - staging) == 0) {
      std::memset(mapping.base.get() + kLinePair, 0,
                  Segment::control_bytes(mapping.size) - kLinePair);
      header.users = 0;
    }
  }
  if (mapping.offset == records_bytes(processes_)) return;
  const std::lock_guard lock(mutex_);
  if (is_own) reclaimable_[mapping.size].push_back(mapping.offset);
  recent_.push_back(mapping);
  while (recent_.size() > kRecentMappings) recent_.pop_front();
}

bool Arena::read_contiguous(int process, uint64_t address, char* to, size_t bytes) const {
  const iovec here{to, bytes}, there{reinterpret_cast<void*>(address), bytes};
  return process_vm_readv(record(process).pid, &here, 1, &there, 1, 0) ==
         static_cast<ssize_t>(bytes);
}

bool Arena::read(int process, uint64_t address, const Piece& to) {
  if (!is_verified_[process]) {
    uint64_t token = 0;
    is_verified_[process] = read_contiguous(process, record(process).token_address,
                                            reinterpret_cast<char*>(&token), sizeof(token)) &&
                            token == record(process).token;
  }
  bool is_read = is_verified_[process];
  if (to.is_contiguous()) {
    is_read = is_read && read_contiguous(process, address, to.data, to.bytes);
  } else {
    constexpr size_t kBlock = 256 << 10;  // stays in the second cache
    for (size_t at = 0; is_read && at < to.bytes; at += kBlock) {
      const Piece block = to.part({at, kBlock});
      is_read = read_contiguous(process, address + at, scratch(), block.bytes);
      if (is_read) block.write(scratch());
    }
  }
  if (!is_read) header().reading_is_refused = true;
  return is_read;
}

}  // namespace distops::shm
