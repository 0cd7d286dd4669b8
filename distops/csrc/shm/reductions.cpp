#include "shm/reductions.h"

#include "float_mode.h"
#include "loops/trade.h"
#include "shm/direct.h"
#include "shm/pair.h"
#include "shm/tuning.h"

namespace distops::shm {
namespace {

Status advance(Channel& channel, Caller& caller, const Folding& call, bool first) {
  return first ? channel.agree({call.signature, 0, 0}, caller) : channel.step(caller);
}

// What the first `ranks` ranks have staged at `offset`. This rank's own part is never read back
// from staging.
struct Operands {
  Operands(Channel& channel, int ranks, size_t staged_bytes, size_t offset, const char* own) {
    for (int rank = 0; rank < ranks; ++rank) {
      of[rank] =
          rank == channel.rank() ? own : channel.posted(rank).room_for(staged_bytes) + offset;
    }
  }
  const char* of[kMaxRanks];
};

// Each rank folds one share of every chunk, so each element is folded once. Three chunks are in
// flight: in one step a rank collects the results of the oldest, folds the next and stages the
// newest. A result overwrites the operands that the peers staged for it. The same cache lines then
// carry data both ways, which halves the traffic between the cores.
Status allreduce_by_shares(Channel& channel, Caller& caller, const Folding& call) {
  const int me = channel.rank(), size = channel.size();
  const size_t lane = lane_bytes(channel.chunk_bytes(), size), chunk_bytes = lane * size;
  const size_t chunks = (call.bytes + chunk_bytes - 1) / chunk_bytes;
  const auto share = [&](size_t chunk, int rank) {
    const Range whole = nth_range(call.bytes, chunk_bytes, chunk);
    const Range part =
        nth_range(whole.bytes, round_up((whole.bytes + size - 1) / size, kLine), rank);
    return Range{whole.at + part.at, part.bytes};
  };
  // In place, the lines of the result are in the cache already.
  const bool streams = streams_result(call.bytes) && call.dst != call.src;

  for (size_t turn = 0;; ++turn) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == me) continue;
      char* const outgoing = channel.next().data + peer * lane;
      const Range done = turn >= 2 ? share(turn - 2, peer) : Range{}, fresh = share(turn, peer);
      trade_loops().move(
          {outgoing, call.dst + done.at, done.bytes, call.src + fresh.at, fresh.bytes, streams});
    }
    if (turn > chunks) return Status::Ok;
    if (turn >= 1) {
      const auto [at, bytes] = share(turn - 1, me);
      const int first_peer = me == 0 ? 1 : 0;
      char* const result = channel.posted(first_peer).data + me * lane;
      Operands operands(channel, size, kSlotBytes, me * lane, call.src + at);
      StandardFloatMode mode;
      if (streams) {
        loops().fold_and_stream(call.fold, operands.of, size, result, call.dst + at, bytes);
      } else {
        call.fold(operands.of, size, result, call.dst + at, bytes);
      }
      for (int peer = first_peer + 1; peer < size; ++peer) {
        if (peer != me) loops().copy(channel.posted(peer).data + me * lane, result, bytes);
      }
    }
    if (Status status = advance(channel, caller, call, turn == 0); status != Status::Ok) {
      return status;
    }
  }
}

}  // namespace

Status allreduce(Channel& channel, Caller& caller, const Folding& call) {
  if (const auto outcome = direct::allreduce(channel, caller, call)) return *outcome;
  const int size = channel.size();
  if (call.bytes > kLongWorkBytes) caller.before_long_work();
  if (size > 1 && call.bytes > fold_everything_limit(size)) {
    return allreduce_by_shares(channel, caller, call);
  }
  if (size == 2 && call.bytes > sizeof(Slot::tiny)) {
    const Piece all{const_cast<char*>(call.src), call.bytes};
    return fold_with_peer(channel, caller, call, all, all);
  }
  return scan(channel, caller, call, size);
}

Status fold_with_peer(Channel& channel, Caller& caller, const Folding& call, Piece own,
                      Piece sent) {
  const int me = channel.rank();
  load_tray(channel, sent, sent.bytes);
  if (Status status = channel.agree({call.signature, 0, 0}, caller); status != Status::Ok) {
    return status;
  }
  const Barter barter{sent,
                      {call.dst, own.bytes},
                      sent.bytes,
                      own.bytes,
                      streams_result(own.bytes) && call.dst != own.data};
  return trade_chunks(channel, caller, barter, [&](const Trade& trade, Range range) {
    const char* const mine = own.part(range).data;
    StandardFloatMode mode;
    trade_loops().fold(trade, call.fold, me == 0 ? mine : trade.tray, me == 0 ? trade.tray : mine);
  });
}

Status scan(Channel& channel, Caller& caller, const Folding& call, int ranks) {
  if (call.bytes > kLongWorkBytes) caller.before_long_work();
  const size_t lane = channel.chunk_bytes();
  for (size_t turn = 0; turn == 0 || turn * lane < call.bytes; ++turn) {
    const auto [at, bytes] = nth_range(call.bytes, lane, turn);
    if (channel.size() > 1) loops().copy(channel.next().room_for(bytes), call.src + at, bytes);
    if (Status status = advance(channel, caller, call, turn == 0); status != Status::Ok) {
      return status;
    }
    if (ranks > 0) {
      const Operands operands(channel, ranks, bytes, 0, call.src + at);
      StandardFloatMode mode;
      call.fold(operands.of, ranks, call.dst + at, nullptr, bytes);
    }
  }
  return Status::Ok;
}

}  // namespace distops::shm
