// How two ranks move data. Each holds one of two trays, and they swap them after every step. A rank
// thus writes the lines that it read last, even from one call to the next, so a line crosses
// between the cores once for each use and not twice.
#pragma once

#include <cstring>

#include "isa.h"
#include "loops/trade.h"
#include "shm/channel.h"
#include "shm/pieces.h"
#include "shm/tuning.h"

namespace distops::shm {

// Stages the first chunk, before the agreement. `extent` bounds the piece, and the peer knows it.
inline void load_tray(Channel& channel, Piece outgoing, size_t extent) {
  loops().copy(extent <= sizeof(Slot::tiny) ? channel.next().tiny : channel.tray(), outgoing.data,
               std::min(outgoing.bytes, kFirstTradeBytes));
}

struct Barter {
  Piece outgoing, incoming;
  size_t extent, peer_extent;  // as given to load_tray
  bool streams;
};

// Follows the agreement. `deliver` gets each chunk's Trade, and the range that it is of a piece.
template <class Deliver>
Status trade_chunks(Channel& channel, Caller& caller, const Barter& barter, Deliver deliver) {
  const size_t longest = std::max(barter.extent, barter.peer_extent);
  const size_t width = trade_bytes(channel.chunk_bytes(), longest);
  char tiny[sizeof(Slot::tiny)];
  for (Range now{0, kFirstTradeBytes};;) {
    const Range next{now.at + now.bytes, width};
    const Piece in = barter.incoming.part(now), out = barter.outgoing.part(next);
    if (longest > sizeof(tiny)) channel.swap_trays();
    char* const tray = longest > sizeof(tiny) ? channel.tray() : tiny;
    if (now.at == 0 && barter.peer_extent <= sizeof(tiny)) {
      std::memcpy(tray, channel.posted(1 - channel.rank()).tiny, sizeof(tiny));
    }
    deliver(Trade{tray, in.data, in.bytes, out.data, out.bytes, barter.streams}, now);
    if (next.at >= longest) return Status::Ok;
    if (Status status = channel.step(caller); status != Status::Ok) return status;
    now = next;
  }
}

}  // namespace distops::shm
