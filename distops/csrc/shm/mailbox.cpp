#include "shm/mailbox.h"

#include <cstring>

#include "shm/copy.h"
#include "shm/direct.h"
#include "shm/spin.h"

namespace distops::shm {
namespace {

// A long message is published in parts, so that both ranks copy at once.
constexpr size_t kFirstPartBytes = 32 << 10, kParts = 8;
// After this much a call returns, to give other messages and signal handlers their turn.
constexpr size_t kTurnBytes = 2 << 20;

// Past here a message begins at the start of an empty ring, whose pages and lines are the warmest.
constexpr size_t kRewindBytes = 192 << 10;

// An envelope in the ring. Its description follows, and then the data or its address.
struct [[gnu::packed]] Head {
  int64_t tag;
  uint64_t bytes : 61, content : 2, by_reference : 1;
  uint32_t description_bytes;

  size_t length() const { return sizeof(Head) + description_bytes + by_reference * 8; }
};

Progress partly(bool moved) { return moved ? Progress::Some : Progress::None; }

}  // namespace

Mailbox::Mailbox(Channel& channel)
    : channel_(channel),
      segment_(channel.segment()),
      rank_(channel.rank()),
      cells_(ring_cells(channel.size())),
      capacity_(ring_bytes(channel.size())),
      buffer_bytes_(ring_buffer_bytes(channel.size())),
      writers_(channel.size()),
      readers_(channel.size()) {
  static_assert(kRingBuffers == 7);
  for (int peer = 0; peer < channel.size(); ++peer)
    writers_[peer].buffers = rank_ < peer ? 0x7654321 : 0xedcba98;
}

Cell& Mailbox::cell(Ring& ring, uint32_t count) const {
  return reinterpret_cast<Cell*>(&ring + 1)[count & (cells_ - 1)];
}

char* Mailbox::data_of(Ring& ring, uint32_t count) const {
  return reinterpret_cast<char*>(&cell(ring, 0) + cells_) + (count & (capacity_ - 1));
}

char* Mailbox::buffer(int peer, uint32_t number) const {
  const bool is_own = (--number < kRingBuffers) == (rank_ < peer);
  Ring& ring = is_own ? segment_.ring(rank_, peer) : segment_.ring(peer, rank_);
  return data_of(ring, 0) + capacity_ + number % kRingBuffers * buffer_bytes_;
}

char* Mailbox::data_of(int peer, const Cell& cell) const {
  return cell.buffer ? buffer(peer, cell.buffer)
                     : data_of(segment_.ring(peer, rank_), readers_[peer].data);
}

void Mailbox::look_at_reader(Ring& ring, Writer& writer) const {
  const uint32_t read = ring.data_read.load(std::memory_order_acquire);
  // The reader may not have heard of a rewind yet.
  if (static_cast<int32_t>(read - writer.data_read) > 0) writer.data_read = read;
}

bool Mailbox::try_rewind(Ring& ring, Writer& writer) const {
  if ((writer.data & (capacity_ - 1)) < kRewindBytes) return false;
  look_at_reader(ring, writer);
  if (writer.data_read != writer.data) return false;
  writer.data_read = writer.data = round_up(writer.data, capacity_);
  return true;
}

Progress Mailbox::try_send(int peer, const Envelope& envelope, const Piece& data, bool is_busy,
                           Caller& caller) {
  Ring& ring = segment_.ring(rank_, peer);
  Writer& writer = writers_[peer];
  if (writer.head_sent == 0) {
    // What fits the ring goes there, so that its sender need not wait for the receiver.
    writer.by_reference = is_busy &&
                          data.bytes > std::max<size_t>(capacity_, kSingleCopySendBytes) &&
                          data.is_contiguous() && channel_.may_read_peers();
  }
  const Head head{envelope.tag, envelope.bytes, static_cast<uint64_t>(envelope.content),
                  writer.by_reference, static_cast<uint32_t>(envelope.description.size())};
  const std::string_view parts[] = {
      {reinterpret_cast<const char*>(&head), sizeof(head)},
      envelope.description,
      {reinterpret_cast<const char*>(&data.data), writer.by_reference ? sizeof(data.data) : 0}};
  const size_t turn_ends = writer.data_sent + kTurnBytes;
  bool moved = false;

  while (writer.head_sent < head.length() || writer.data_sent < data.bytes) {
    if (writer.awaits_answer) {
      const uint32_t answers = ring.answers.load(std::memory_order_acquire);
      if (answers >> 1 != (writer.references & INT32_MAX)) return partly(moved);
      writer.awaits_answer = false;
      writer.data_sent = answers & 1 ? 0 : data.bytes;
      continue;
    }
    if (writer.data_sent >= turn_ends) return Progress::Some;
    // Acquire pairs with the release in finish_cell(): the reader has finished with that room.
    if (writer.cells - writer.cells_read == cells_) {
      writer.cells_read = ring.cells_read.load(std::memory_order_acquire);
      if (writer.cells - writer.cells_read == cells_) return partly(moved);
    }
    const size_t here = std::min(head.length() - writer.head_sent, sizeof(Cell::bytes));
    const bool ends_head = here && writer.head_sent + here == head.length();
    const bool has_data = here == 0 || (ends_head && !writer.by_reference);
    size_t rest = has_data ? data.bytes - writer.data_sent : 0, in_data = 0;
    bool rewinds = false;
    uint32_t held = 0;
    if (here + rest > sizeof(Cell::bytes) && writer.buffers) {
      held = writer.buffers & 15, writer.buffers >>= 4;
      in_data = std::min<size_t>(std::exchange(rest, 0), buffer_bytes_);
      // Its lines are this core's already, which is what the C library's copy is best at.
      const Piece part = data.part({writer.data_sent, in_data});
      char* const room = buffer(peer, held);
      part.is_contiguous() ? void(std::memcpy(room, part.data, in_data)) : part.read(room);
    } else if (here + rest > sizeof(Cell::bytes)) {
      rewinds = !writer.has_used_ring && try_rewind(ring, writer);
      writer.has_used_ring = true;
      const size_t part = std::max(kFirstPartBytes, writer.data_sent / 2) / kLine * kLine;
      const size_t before_wrap = capacity_ - (writer.data & (capacity_ - 1));
      in_data = std::min({std::exchange(rest, 0), part, capacity_ / kParts, before_wrap});
      if (round_up(in_data, kLine) > capacity_ - (writer.data - writer.data_read)) {
        look_at_reader(ring, writer);
      }
      in_data = std::min<size_t>(in_data, capacity_ - (writer.data - writer.data_read));
      if (in_data == 0 && here == 0) return partly(moved);
      if (writer.data_sent >= kLongWorkBytes) caller.before_long_work();
      data.part({writer.data_sent, in_data}).stage(data_of(ring, writer.data));
      writer.data += round_up(in_data, kLine);
    }
    // Put together here, so that the line that the reader polls changes hands once.
    char bytes[sizeof(Cell::bytes)];
    size_t filled = 0, skip = writer.head_sent;
    for (std::string_view part : parts) {
      if (skip < part.size()) filled += part.copy(bytes + filled, here - filled, skip);
      skip -= std::min(skip, part.size());
    }
    data.part({writer.data_sent, rest}).read(bytes + here);
    Cell& next = cell(ring, writer.cells);
    next.here = here + rest, next.rewinds = rewinds, next.in_data = in_data, next.buffer = held;
    std::memcpy(next.bytes, bytes, sizeof(bytes));
    next.number.store(++writer.cells, std::memory_order_release);
    notify(peer);
    std::atomic<bool>& has_mail = segment_.control(peer).doorbell.has_mail;
    if (!has_mail.load(std::memory_order_relaxed)) has_mail = true;
    writer.head_sent += here, writer.data_sent += rest + in_data;
    if (ends_head && writer.by_reference) writer.awaits_answer = true, ++writer.references;
    moved = true;
  }
  writer.head_sent = writer.data_sent = 0;
  writer.has_used_ring = false;
  return Progress::Done;
}

Cell* Mailbox::next_cell(Ring& ring, Reader& reader) const {
  Cell& next = cell(ring, reader.cells);
  // Acquire pairs with the writer's release: whoever sees the number sees the cell and its data.
  if (next.number.load(std::memory_order_acquire) != reader.cells + 1) return nullptr;
  if (next.rewinds) reader.data = round_up(reader.data, capacity_);
  return &next;
}

void Mailbox::finish_cell(int peer, Ring& ring, Reader& reader) {
  reader.used = 0;
  ring.data_read.store(reader.data, std::memory_order_release);
  ring.cells_read.store(++reader.cells, std::memory_order_release);
  notify(peer);
}

Progress Mailbox::probe(int peer, Envelope& envelope) {
  Ring& ring = segment_.ring(peer, rank_);
  Reader& reader = readers_[peer];
  bool moved = false;
  while (const Cell* const next = next_cell(ring, reader)) {
    // The first data comes while the envelope is matched.
    for (size_t at = 0; at < std::min<size_t>(next->in_data, kPage); at += kLine) {
      __builtin_prefetch(data_of(peer, *next) + at);
    }
    Head head;
    std::memcpy(&head, reader.head.empty() ? next->bytes : reader.head.data(), sizeof(head));
    reader.used = std::min<size_t>(next->here, head.length() - reader.head.size());
    const char* whole = next->bytes;
    if (head.length() > sizeof(Cell::bytes)) {
      whole = reader.head.append(next->bytes, reader.used).data();
      moved = true;
      if (reader.head.size() < head.length()) {
        finish_cell(peer, ring, reader);
        continue;
      }
    }
    envelope.tag = head.tag, envelope.bytes = head.bytes;
    envelope.content = static_cast<Envelope::Content>(head.content);
    envelope.description.assign(whole + sizeof(head), head.description_bytes);
    if (head.by_reference) std::memcpy(&reader.address, whole + head.length() - 8, 8);
    reader.head.clear();
    if (reader.used == next->here && next->in_data == 0) finish_cell(peer, ring, reader);
    return Progress::Done;
  }
  return partly(moved);
}

Progress Mailbox::try_recv(int peer, const Piece& data, Caller& caller) {
  Ring& ring = segment_.ring(peer, rank_);
  Reader& reader = readers_[peer];
  if (reader.address) return read_reference(peer, data, caller);
  const size_t start = reader.received;
  while (reader.received < data.bytes) {
    const Cell* const next = next_cell(ring, reader);
    if (!next || reader.received >= start + kTurnBytes) return partly(reader.received > start);
    if (reader.received >= kLongWorkBytes) caller.before_long_work();
    const size_t here = next->here - reader.used, in_data = next->in_data;
    if (here) data.part({reader.received, here}).write(next->bytes + reader.used);
    const Piece part = data.part({reader.received + here, in_data});
    char* const staged = data_of(peer, *next);
    reader.received += here + in_data;
    if (next->buffer) {
      part.is_contiguous() ? void(std::memcpy(part.data, staged, in_data)) : part.write(staged);
      writers_[peer].buffers = writers_[peer].buffers << 4 | next->buffer;
    } else if (in_data) {
      swap_staged(staged, part, {}, false);
      reader.data += round_up(in_data, kLine);
    }
    finish_cell(peer, ring, reader);
  }
  reader.received = 0;
  return Progress::Done;
}

Progress Mailbox::read_reference(int peer, const Piece& data, Caller& caller) {
  Reader& reader = readers_[peer];
  caller.before_long_work();
  const Piece part = data.part({reader.received, kTurnBytes});
  const bool is_read = channel_.read(peer, reader.address + reader.received, part);
  // A sender that leaves without its answer first closes or breaks the channel, and may then change
  // its array. The fence keeps the read ahead of this look, so what it saw never counts.
  std::atomic_thread_fence(std::memory_order_acquire);
  if (!channel_.usable() || channel_.presence(peer) != Presence::Attached) return Progress::None;
  reader.received += part.bytes;
  if (is_read && reader.received < data.bytes) return Progress::Some;
  reader.address = reader.received = 0;
  segment_.ring(peer, rank_)
      .answers.store(++reader.references << 1 | !is_read, std::memory_order_release);
  notify(peer);
  direct::calls += is_read;
  return is_read ? Progress::Done : Progress::Some;
}

void Mailbox::notify(int rank) {
  Doorbell& doorbell = segment_.control(rank).doorbell;
  // With the fence in wait(): either that rank sees the news, or this one sees that it sleeps.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (doorbell.sleepers.load(std::memory_order_relaxed) && doorbell.sleepers.exchange(0)) {
    ++doorbell.rings;
    wake_all(doorbell.rings);
  }
}

bool Mailbox::may_have_messages() {
  return channel_.usable() && segment_.control(rank_).doorbell.has_mail.exchange(false);
}

bool Mailbox::has_left_unread(int peer) const {
  return channel_.presence(peer) >= Presence::Closed && segment_.control(peer).doorbell.has_mail &&
         segment_.ring(rank_, peer).cells_read != writers_[peer].cells;
}

void Mailbox::wait(FunctionRef<bool()> ready, bool spins, Caller& caller) {
  if (spins && spin(channel_.oversubscribed, caller, ready)) return;
  caller.before_long_work();
  Doorbell& doorbell = segment_.control(rank_).doorbell;
  const uint32_t heard = doorbell.rings;
  doorbell.sleepers = 1;
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (ready()) return;
  sleep_on(doorbell.rings, heard);
  ready();
}

}  // namespace distops::shm
