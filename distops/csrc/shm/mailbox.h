// Messages from one rank to another, apart from the collectives' slots. A message is its envelope
// and its data, streamed through the pair's ring. For a large one the ring may carry only the
// data's address: the receiver then reads it from the sender's memory, and answers.
//
// A pair also has a few buffers, which its data takes in place of the ring while the sender holds
// one. The receiver keeps it for its own messages. So ranks that answer each other write the lines
// that they have just read, as in pair.h.
#pragma once

#include <string>
#include <vector>

#include "shm/channel.h"

namespace distops::shm {

// See Transport for the rules of these methods.
class Mailbox {
 public:
  explicit Mailbox(Channel& channel);

  Progress try_send(int peer, const Envelope& envelope, const Piece& data, bool is_busy,
                    Caller& caller);
  Progress probe(int peer, Envelope& envelope);
  Progress try_recv(int peer, const Piece& data, Caller& caller);

  void wait(FunctionRef<bool()> ready, bool spins, Caller& caller);
  void notify(int rank);

  bool may_have_messages();
  bool has_left_unread(int peer) const;

 private:
  // The counts of cells and bytes wrap.
  struct Writer {
    uint32_t cells = 0, data = 0;
    uint32_t cells_read = 0, data_read = 0;  // when it last looked
    uint32_t references = 0;
    uint64_t buffers = 0;  // a stack of those that this rank holds, as a Cell's four bits each
    // Of the message under way.
    size_t head_sent = 0, data_sent = 0;
    bool by_reference = false, awaits_answer = false, has_used_ring = false;
  };
  struct Reader {
    uint32_t cells = 0, data = 0;
    size_t used = 0;  // of the bytes in the current cell itself
    uint32_t references = 0;
    // Of the message under way.
    std::string head;  // if it is longer than a cell
    size_t received = 0;
    uint64_t address = 0;
  };

  Cell& cell(Ring& ring, uint32_t count) const;
  char* data_of(Ring& ring, uint32_t count) const;
  char* buffer(int peer, uint32_t number) const;
  char* data_of(int peer, const Cell& cell) const;
  void look_at_reader(Ring& ring, Writer& writer) const;
  bool try_rewind(Ring& ring, Writer& writer) const;
  Cell* next_cell(Ring& ring, Reader& reader) const;
  void finish_cell(int peer, Ring& ring, Reader& reader);
  Progress read_reference(int peer, const Piece& data, Caller& caller);

  Channel& channel_;
  const Segment& segment_;
  const int rank_;
  const uint32_t cells_, capacity_, buffer_bytes_;
  std::vector<Writer> writers_;
  std::vector<Reader> readers_;
};

}  // namespace distops::shm
