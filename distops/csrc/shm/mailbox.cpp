// The cursors, flags and bells are all sequentially consistent. So whoever sees a cursor sees the
// bytes behind it, and of a rank that raises a flag and then looks at a counter, and one that
// moves the counter and then looks at the flag, at least one sees the other.
#include "shm/mailbox.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <utility>

#include "shm/spin.h"
#include "shm/tuning.h"

namespace distops::shm {
namespace {

// A long letter is published in parts of the ring, so that both ranks copy at once.
constexpr size_t kParts = 4;
// After this much a call returns, to give other letters and signal handlers their turn.
constexpr size_t kTurnBytes = 4 << 20;

}  // namespace

Mailbox::Mailbox(Channel& channel)
    : channel_(channel),
      segment_(channel.segment()),
      rank_(channel.rank()),
      capacity_(ring_bytes(channel.size())),
      peers_(channel.size()) {}

bool Mailbox::send(int dst, Piece label, Piece data, Caller& caller) {
  Ring& ring = segment_.ring(rank_, dst);
  uint64_t label_bytes = label.bytes;
  const Piece length{reinterpret_cast<char*>(&label_bytes), sizeof(label_bytes)};
  size_t& sent = peers_[dst].sent;
  const size_t total = length.bytes + label.bytes + data.bytes, turn_ends = sent + kTurnBytes;
  uint64_t written = ring.written;
  while (sent < total) {
    if (sent >= turn_ends) {
      chime(rank_);
      return false;
    }
    if (written - ring.read == capacity_) {
      ring.writer_waits = true;
      if (written - ring.read == capacity_) return false;
    }
    size_t room = std::min<size_t>(capacity_ - (written - ring.read), capacity_ / kParts);
    if (std::min(room, total - sent) >= kLongWorkBytes) caller.before_long_work();
    size_t start = 0;
    for (const Piece& piece : {length, label, data}) {
      const size_t end = start + piece.bytes;
      while (room && sent < end) {
        const size_t at = written % capacity_, bytes = std::min({room, end - sent, capacity_ - at});
        std::memcpy(ring.data() + at, piece.data + (sent - start), bytes);
        sent += bytes, written += bytes, room -= bytes;
      }
      start = end;
    }
    ring.written = written;
    chime(dst);
  }
  sent = 0;
  return true;
}

std::optional<std::string> Mailbox::open(int src, Caller& caller) {
  Progress& peer = peers_[src];
  if (!peer.label) {
    if (!read(src, {reinterpret_cast<char*>(&peer.label_bytes), sizeof(peer.label_bytes)}, caller))
      return std::nullopt;
    peer.label.emplace(peer.label_bytes, '\0');
  }
  if (!read(src, {peer.label->data(), peer.label->size()}, caller)) return std::nullopt;
  return std::exchange(peer.label, std::nullopt);
}

bool Mailbox::receive(int src, Piece data, Caller& caller) { return read(src, data, caller); }

bool Mailbox::read(int src, Piece into, Caller& caller) {
  Ring& ring = segment_.ring(src, rank_);
  size_t& received = peers_[src].received;
  const size_t turn_ends = received + kTurnBytes;
  uint64_t read = ring.read;
  while (received < into.bytes) {
    if (received >= turn_ends) {
      chime(rank_);
      return false;
    }
    const size_t at = read % capacity_;
    const size_t bytes = std::min<size_t>(
        {ring.written - read, into.bytes - received, capacity_ - at, capacity_ / kParts});
    if (bytes == 0) return false;
    if (bytes >= kLongWorkBytes) caller.before_long_work();
    std::memcpy(into.data + received, ring.data() + at, bytes);
    received += bytes;
    ring.read = read += bytes;
    if (ring.writer_waits && ring.writer_waits.exchange(false)) chime(src);
  }
  received = 0;
  return true;
}

bool Mailbox::is_short(size_t bytes) const { return bytes <= capacity_ / kParts; }

bool Mailbox::fits_at_once(int dst, size_t label_bytes, size_t data_bytes) const {
  const Ring& ring = segment_.ring(rank_, dst);
  const size_t bytes = sizeof(uint64_t) + label_bytes + data_bytes;
  return is_short(bytes) && bytes <= capacity_ - (ring.written - ring.read);
}

bool Mailbox::expect(int src, Caller& caller) const {
  const Ring& ring = segment_.ring(src, rank_);
  return spin(channel_.crowded, caller, [&] { return ring.written != ring.read; });
}

std::optional<std::string> Mailbox::peek(int src) const {
  Ring& ring = segment_.ring(src, rank_);
  uint64_t cursor = ring.read;
  const auto copy = [&](char* into, size_t bytes) {
    if (ring.written - cursor < bytes) return false;
    const size_t at = cursor % capacity_, before_wrap = std::min(bytes, capacity_ - at);
    std::memcpy(into, ring.data() + at, before_wrap);
    std::memcpy(into + before_wrap, ring.data(), bytes - before_wrap);
    cursor += bytes;
    return true;
  };
  uint64_t bytes;
  if (!copy(reinterpret_cast<char*>(&bytes), sizeof(bytes)) || !is_short(bytes))
    return std::nullopt;
  std::string label(bytes, '\0');
  if (!copy(label.data(), bytes)) return std::nullopt;
  return label;
}

bool Mailbox::came_at_once(int src, size_t label_bytes, size_t data_bytes) const {
  const Ring& ring = segment_.ring(src, rank_);
  const size_t bytes = sizeof(uint64_t) + label_bytes + data_bytes;
  return is_short(bytes) && bytes <= ring.written - ring.read;
}

void Mailbox::chime(int rank) {
  Bell& bell = segment_.seat(rank).bell;
  ++bell.chimes;
  if (bell.sleepers) syscall(SYS_futex, &bell.chimes, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Mailbox::wait(uint32_t heard, bool spin_first, Caller& caller) {
  Bell& bell = segment_.seat(rank_).bell;
  const auto chimed = [&] { return bell.chimes != heard; };
  if (spin_first && spin(channel_.crowded, caller, chimed)) return true;
  caller.before_long_work();
  ++bell.sleepers;
  syscall(SYS_futex, &bell.chimes, FUTEX_WAIT, heard, &kTick, nullptr, 0);
  --bell.sleepers;
  return chimed();
}

}  // namespace distops::shm
