#include "float_mode.h"
#include "loops/trade.h"
#include "shm/direct.h"
#include "shm/pieces.h"
#include "shm/reductions.h"
#include "shm/tuning.h"

namespace distops::shm {

Status reduce_scatter(Channel& channel, Caller& caller, const Folding& call,
                      std::span<const size_t> bounds) {
  if (const auto outcome = direct::reduce_scatter(channel, caller, call, bounds)) return *outcome;
  if (call.bytes > kLongWorkBytes) caller.before_long_work();
  const int me = channel.rank(), size = channel.size();
  const auto length = [&](int rank) { return bounds[rank + 1] - bounds[rank]; };
  if (size == 2) {
    const auto share = [&](int rank) {
      return Piece{const_cast<char*>(call.src) + bounds[rank], length(rank)};
    };
    return fold_with_peer(channel, caller, call, share(me), share(1 - me));
  }
  size_t longest = 0;
  int receivers = 0;  // only they get a lane, so a reduce to one root fills the whole chunk
  for (int rank = 0; rank < size; ++rank) {
    longest = std::max(longest, length(rank));
    receivers += length(rank) > 0;
  }
  const size_t lane = std::min(longest, lane_bytes(channel.chunk_bytes(), std::max(receivers, 1)));
  const size_t staged_bytes = lane * receivers;

  for (size_t turn = 0; turn == 0 || turn * lane < longest; ++turn) {
    size_t offset = 0, my_offset = 0;
    for (int rank = 0; rank < size; ++rank) {
      if (length(rank) == 0) continue;
      const auto [at, bytes] = nth_range(length(rank), lane, turn);
      if (rank == me) {
        my_offset = offset;
      } else {
        loops().copy(channel.next().room_for(staged_bytes) + offset, call.src + bounds[rank] + at,
                     bytes);
      }
      offset += lane;
    }
    const Status status =
        turn == 0 ? channel.agree({call.signature, 0, 0}, caller) : channel.step(caller);
    if (status != Status::Ok) return status;
    const auto [at, bytes] = nth_range(length(me), lane, turn);
    const auto staged = [&](int rank) {
      return channel.posted(rank).room_for(staged_bytes) + my_offset;
    };
    const char* sources[kMaxRanks];
    for (int rank = 0; rank < size; ++rank) sources[rank] = staged(rank);
    sources[me] = call.src + bounds[me] + at;
    StandardFloatMode mode;
    call.fold(sources, size, call.dst + at, nullptr, bytes);
    for (int rank = 0; rank < size; ++rank) {
      if (rank != me) trade_loops().take_over(staged(rank), bytes);
    }
  }
  return Status::Ok;
}

}  // namespace distops::shm
