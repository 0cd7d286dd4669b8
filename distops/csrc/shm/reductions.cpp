#include "shm/reductions.h"

#include "float_mode.h"
#include "shm/direct.h"
#include "shm/pieces.h"
#include "shm/tuning.h"

namespace distops::shm {
namespace {

Status advance(Channel& channel, Caller& caller, const Folding& call, bool first) {
  return first ? channel.agree({call.signature, 0, 0}, caller) : channel.step(caller);
}

// Folds what the first `ranks` ranks have staged at `offset`. This rank's own part is never read
// back from staging.
void fold_posted(Channel& channel, Fold fold, int ranks, size_t staged_bytes, size_t offset,
                 const char* own, char* dst, char* copy, size_t bytes) {
  const char* sources[kMaxRanks];
  for (int rank = 0; rank < ranks; ++rank) {
    sources[rank] =
        rank == channel.rank() ? own : channel.posted(rank).room_for(staged_bytes) + offset;
  }
  StandardFloatMode mode;
  fold(sources, ranks, dst, copy, bytes);
}

// Each rank folds one share of every chunk, so each element is folded once. Three chunks are in
// flight: in one step a rank collects the results of the oldest, folds the next and stages the
// newest. For n bytes it stages n, and reads 2n(size - 1)/size from its peers.
Status allreduce_by_shares(Channel& channel, Caller& caller, const Folding& call) {
  const int me = channel.rank(), size = channel.size();
  const size_t lane = lane_bytes(size), chunk_bytes = lane * size;
  const size_t chunks = (call.bytes + chunk_bytes - 1) / chunk_bytes;
  const auto share = [&](size_t chunk, int rank) {
    const Range whole = nth_range(call.bytes, chunk_bytes, chunk);
    const Range part =
        nth_range(whole.bytes, round_up((whole.bytes + size - 1) / size, kLine), rank);
    return Range{whole.at + part.at, part.bytes};
  };
  // With one peer, a result overwrites the operand that the peer staged. The same cache lines then
  // carry data both ways, which halves the traffic between the cores.
  const bool pair = size == 2;
  // In place, the lines of the result are in the cache already.
  const bool streams = call.bytes >= kStreamBytes && call.dst != call.src;
  const Copy copy = loops().copy, deliver = streams ? loops().stream : copy;

  for (size_t turn = 0;; ++turn) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == me) continue;
      char* const outgoing = channel.next().data + peer * lane;
      const char* const result = pair ? outgoing : channel.posted(peer).data + peer * lane;
      const Range done = turn >= 2 ? share(turn - 2, peer) : Range{}, fresh = share(turn, peer);
      if (pair && !streams && done.bytes == fresh.bytes) {
        loops().relay(call.dst + done.at, outgoing, call.src + fresh.at, fresh.bytes);
      } else {
        deliver(call.dst + done.at, result, done.bytes);
        copy(outgoing, call.src + fresh.at, fresh.bytes);
      }
    }
    if (turn > chunks) return Status::Ok;
    if (turn >= 1) {
      const Range mine = share(turn - 1, me);
      char* const result = (pair ? channel.posted(1 - me) : channel.next()).data + me * lane;
      fold_posted(channel, call.fold, size, kSlotBytes, me * lane, call.src + mine.at, result,
                  streams ? nullptr : call.dst + mine.at, mine.bytes);
      if (streams) deliver(call.dst + mine.at, result, mine.bytes);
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
  if (size == 1 || call.bytes <= fold_everything_limit(size)) {
    return scan(channel, caller, call, size);
  }
  caller.before_long_work();
  return allreduce_by_shares(channel, caller, call);
}

Status scan(Channel& channel, Caller& caller, const Folding& call, int ranks) {
  if (call.bytes > kLongWorkBytes) caller.before_long_work();
  const size_t lane = lane_bytes(1);
  for (size_t turn = 0; turn == 0 || turn * lane < call.bytes; ++turn) {
    const auto [at, bytes] = nth_range(call.bytes, lane, turn);
    if (channel.size() > 1) loops().copy(channel.next().room_for(bytes), call.src + at, bytes);
    if (Status status = advance(channel, caller, call, turn == 0); status != Status::Ok) {
      return status;
    }
    if (ranks > 0) {
      fold_posted(channel, call.fold, ranks, bytes, 0, call.src + at, call.dst + at, nullptr,
                  bytes);
    }
  }
  return Status::Ok;
}

}  // namespace distops::shm
