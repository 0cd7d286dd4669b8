// Transfers over a Wire. A message's first part holds its envelope and any short data. Longer data
// follows in pieces, straight from and into the arrays where it can.
#pragma once

#include <array>
#include <vector>

#include "net/wire.h"
#include "transport/transport.h"

namespace distops::net {

// See Transport for the rules of these methods.
class Mailbox {
 public:
  Mailbox(Wire& wire, int size);
  ~Mailbox();

  Progress try_send(int peer, const Envelope& envelope, const Piece& data);
  Progress probe(int peer, Envelope& envelope);
  Progress try_recv(int peer, const Piece& data);
  // Abandons what is unfinished. `keep` holds a Piece's owner.
  void stop(FunctionRef<Keeper(void*)> keep);

  // When a part last came from `peer`, by coarse_seconds(). Any thread may ask.
  double moved_at(int peer) const { return moved_at_[peer].load(std::memory_order_relaxed); }

 private:
  struct Stream;

  Stream& stream(int peer, bool is_send);
  void post(Stream& stream, Request& request, char* data, size_t bytes, void* owner = nullptr);
  Progress move_pieces(Stream& stream, const Piece& data);

  Wire& wire_;
  std::vector<std::array<std::shared_ptr<Stream>, 2>> streams_;  // from and to each peer
  std::vector<std::atomic<double>> moved_at_;
  bool has_stopped_ = false;
};

}  // namespace distops::net
