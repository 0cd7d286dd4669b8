#include "shm/segment.h"

#include <sys/mman.h>

#include <system_error>

namespace distops::shm {

Segment::Segment(int fd, int size) : size_(size), bytes_(bytes(size)) {
  void* base = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (base == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), "mapping the shared segment");
  }
  base_ = static_cast<char*>(base);
  slots_ = reinterpret_cast<Slot*>(base_ + slots_offset(size));
}

Segment::~Segment() { munmap(base_, bytes_); }

}  // namespace distops::shm
