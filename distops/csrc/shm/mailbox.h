// Letters from one rank to another, apart from the collectives' slots. A letter is the length of
// its label, the label and the data, streamed through the pair's ring.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shm/channel.h"
#include "shm/move.h"

namespace distops::shm {

// `send`, `open` and `receive` move what they can and never wait. One thread at a time may call
// them, and it calls again with the same arguments until they succeed.
class Mailbox {
 public:
  explicit Mailbox(Channel& channel);

  bool send(int dst, Piece label, Piece data, Caller& caller);
  // Returns the label of the next letter, whose data `receive` must then take.
  std::optional<std::string> open(int src, Caller& caller);
  bool receive(int src, Piece data, Caller& caller);

  // For moving a short letter in one go, while no other to or from that peer is under way.
  bool fits_at_once(int dst, size_t label_bytes, size_t data_bytes) const;
  // Polls briefly, and returns whether anything has come.
  bool expect(int src, Caller& caller) const;
  // Returns the next letter's label if that has come, and leaves it in the ring.
  std::optional<std::string> peek(int src) const;
  bool came_at_once(int src, size_t label_bytes, size_t data_bytes) const;
  uint64_t bytes_read(int src) const { return segment_.ring(src, rank_).read; }

  // Read it before trying to move anything: it changes whenever another try may get further.
  uint32_t chimes() const { return segment_.seat(rank_).bell.chimes; }
  // Returns whether chimes() left `heard` within a tick. Any number of threads may wait.
  bool wait(uint32_t heard, bool spin_first, Caller& caller);

 private:
  // How far the letters to and from a peer have got.
  struct Progress {
    size_t sent = 0, received = 0;
    uint64_t label_bytes = 0;
    std::optional<std::string> label;  // once its length is known
  };

  bool read(int src, Piece into, Caller& caller);
  bool is_short(size_t bytes) const;
  void chime(int rank);

  Channel& channel_;
  const Segment& segment_;
  const int rank_;
  const size_t capacity_;
  std::vector<Progress> peers_;
};

}  // namespace distops::shm
