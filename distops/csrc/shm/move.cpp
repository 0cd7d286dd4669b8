#include "shm/move.h"

#include "isa.h"
#include "shm/pair.h"
#include "shm/tuning.h"

namespace distops::shm {

Move::Move(Channel& channel, Caller& caller, std::span<const Piece> outgoing)
    : channel_(channel),
      caller_(caller),
      outgoing_(outgoing),
      lanes_(outgoing.size()),
      lane_bytes_(lane_bytes(channel.chunk_bytes(), static_cast<int>(lanes_))) {
  for (const Piece& piece : outgoing) extent_ = std::max(extent_, piece.bytes);
}

// Short pieces are packed close, so that they share cache lines.
size_t Move::stride(size_t extent) const { return std::min(extent, lane_bytes_); }

void Move::stage(size_t turn) {
  if (channel_.size() == 1) return;
  char* const room = channel_.next().room_for(stride(extent_) * lanes_);
  for (size_t lane = 0; lane < lanes_; ++lane) {
    if (lanes_ > 1 && lane == static_cast<size_t>(channel_.rank())) continue;
    const auto [at, bytes] = nth_range(outgoing_[lane].bytes, lane_bytes_, turn);
    loops().copy(room + lane * stride(extent_), outgoing_[lane].data + at, bytes);
  }
}

Status Move::begin(uint64_t signature, uint64_t layout) {
  if (extent_ * lanes_ > kLongWorkBytes) caller_.before_long_work();
  if (channel_.size() == 2) {
    load_tray(channel_, outgoing_to(1 - channel_.rank()), extent_);
  } else {
    stage(0);
  }
  return channel_.agree({signature, extent_, layout}, caller_);
}

Status Move::finish_pair(std::span<const Piece> incoming) {
  const int me = channel_.rank(), peer = 1 - me;
  const size_t peer_extent = channel_.posted(peer).claim.extent;
  if (2 * std::max(extent_, peer_extent) > kLongWorkBytes) caller_.before_long_work();
  const Piece sent = outgoing_to(peer), kept = outgoing_to(me);
  const bool streams = streams_result(incoming[me].bytes + incoming[peer].bytes);
  // In place, the lines of the result are in the cache already.
  const Barter barter{sent, incoming[peer], extent_, peer_extent,
                      streams && sent.data != incoming[peer].data};
  const Copy keep = streams ? loops().stream : loops().copy;
  return trade_chunks(channel_, caller_, barter, [&](const Trade& trade, Range range) {
    trade_loops().move(trade);
    const Piece to = incoming[me].part(range);
    if (to.bytes && incoming[me].data != kept.data) keep(to.data, kept.data + range.at, to.bytes);
  });
}

Status Move::finish(std::span<const Piece> incoming) {
  if (channel_.size() == 2) return finish_pair(incoming);
  const int me = channel_.rank(), size = channel_.size();
  const size_t my_lane = lanes_ > 1 ? me : 0;
  size_t strides[kMaxRanks], longest = 0;
  for (int rank = 0; rank < size; ++rank) {
    const size_t extent = channel_.posted(rank).claim.extent;
    strides[rank] = stride(extent);
    longest = std::max(longest, extent);
  }
  if (longest * size > kLongWorkBytes) caller_.before_long_work();

  for (size_t turn = 0;;) {
    // Starting with itself and going round, each rank reads a different peer at any moment.
    for (int hop = 0, rank = me; hop < size; ++hop, rank = rank + 1 < size ? rank + 1 : 0) {
      const auto [at, bytes] = nth_range(incoming[rank].bytes, lane_bytes_, turn);
      if (bytes == 0) continue;
      char* const from = rank == me ? outgoing_[my_lane].data + at
                                    : channel_.posted(rank).room_for(strides[rank] * lanes_) +
                                          my_lane * strides[rank];
      char* const to = incoming[rank].data + at;
      if (lanes_ > 1 && rank != me) {
        // Nobody else reads this lane.
        trade_loops().move({from, to, bytes, nullptr, 0, false});
      } else if (to != from) {
        loops().copy(to, from, bytes);
      }
    }
    if (++turn * lane_bytes_ >= longest) return Status::Ok;
    stage(turn);
    if (Status status = channel_.step(caller_); status != Status::Ok) return status;
  }
}

}  // namespace distops::shm
