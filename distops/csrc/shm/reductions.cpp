// The collectives that fold. Each carries the agreement on its first step, and writes its target
// only after it.

#include "shm/copy.h"
#include "shm/direct.h"
#include "shm/pair.h"
#include "shm/transport.h"

namespace distops::shm {
namespace {

// Nothing, if a peer has made an offer that these ranks cannot take up. All then begin again.
using Outcome = direct::Outcome;

Outcome advance(Channel& channel, Caller& caller, Exchange& exchange, bool is_first) {
  if (!is_first) return channel.step(caller);
  const Status status = channel.agree(exchange, caller);
  return status == Status::Ok && channel.has_offer() ? Outcome() : status;
}

template <class Algorithm>
Status until_all_stage(Algorithm algorithm) {
  for (;;) {
    if (const Outcome outcome = algorithm()) return *outcome;
  }
}

// What the first `ranks` ranks have staged at `offset`. This rank's own part is never read back
// from staging.
struct Operands {
  Operands(Channel& channel, int ranks, size_t staged_bytes, size_t offset, const Piece& own) {
    for (int rank = 0; rank < ranks; ++rank) {
      of[rank] = rank == channel.rank() ? own.view()
                                        : channel.posted(rank).room_for(staged_bytes) + offset;
    }
  }
  const char* of[kMaxRanks];
};

// Each rank folds one share of every chunk, so each element is folded once. Three chunks are in
// flight: in one step a rank collects the results of the oldest, folds the next and stages the
// newest. A result overwrites the operands that the peers staged for it. The same cache lines then
// carry data both ways, which halves the traffic between the cores.
Outcome allreduce_by_shares(Channel& channel, Caller& caller, Exchange& exchange) {
  const int me = channel.rank(), size = channel.size();
  const Piece &src = exchange.sources[0], &dst = exchange.targets[0];
  const size_t lane = lane_bytes(channel.chunk_bytes(), size), chunk_bytes = lane * size;
  const size_t chunks = (src.bytes + chunk_bytes - 1) / chunk_bytes;
  const auto share = [&](size_t chunk, int rank) {
    const Range whole = nth_range(src.bytes, chunk_bytes, chunk);
    const Range part =
        nth_range(whole.bytes, round_up((whole.bytes + size - 1) / size, kLine), rank);
    return Range{whole.at + part.at, part.bytes};
  };
  // In place, the lines of the result are in the cache already.
  const bool streams = streams_result(src.bytes) && dst.is_contiguous() && dst.data != src.data;

  for (size_t turn = 0;; ++turn) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == me) continue;
      swap_staged(channel.next().data + peer * lane,
                  dst.part(turn >= 2 ? share(turn - 2, peer) : Range{}),
                  src.part(share(turn, peer)), streams);
    }
    if (turn > chunks) return Status::Ok;
    if (turn >= 1) {
      const Range range = share(turn - 1, me);
      const Piece own = dst.part(range);
      const int first_peer = me == 0 ? 1 : 0;
      char* const result = channel.posted(first_peer).data + me * lane;
      Operands operands(channel, size, kSlotBytes, me * lane, src.part(range));
      StandardFloatMode mode;
      if (streams) {
        loops().fold_and_stream(exchange.fold, operands.of, size, result, own.data, own.bytes);
      } else {
        exchange.fold(operands.of, size, result, own.data, own.bytes);
        if (!own.is_contiguous()) own.write(result);
      }
      for (int peer = first_peer + 1; peer < size; ++peer) {
        if (peer != me) loops().copy(channel.posted(peer).data + me * lane, result, own.bytes);
      }
    }
    if (Outcome outcome = advance(channel, caller, exchange, turn == 0); outcome != Status::Ok) {
      return outcome;
    }
  }
}

// For two ranks: each sends a piece, and folds what it gets with its `own`.
Outcome fold_with_peer(Channel& channel, Caller& caller, Exchange& exchange, const Piece& own,
                       const Piece& sent) {
  const bool is_one_way = own.bytes == 0 || sent.bytes == 0;
  load_pair_buffer(channel, sent, sent.bytes, is_one_way);
  if (Outcome outcome = advance(channel, caller, exchange, true); outcome != Status::Ok) {
    return outcome;
  }
  const Piece& dst = exchange.targets[0];
  const bool is_first = channel.rank() == 0;
  const bool streams = streams_result(own.bytes) && dst.data != own.data;
  const auto swap = [&](char* staged, Range now, Range next) {
    const Piece target = dst.part(now), refill = sent.part(next);
    const char* const mine = own.part(now).view();
    const char* const operands[] = {is_first ? mine : staged, is_first ? staged : mine};
    if (target.is_contiguous() && refill.is_contiguous()) {
      StandardFloatMode mode;
      swap_loops().fold({staged, target.data, target.bytes, refill.data, refill.bytes, streams},
                        exchange.fold, operands[0], operands[1]);
    } else {
      fold_into(target, exchange.fold, operands, 2);
      refill.stage(staged);
    }
  };
  return swap_chunks(channel, caller, sent.bytes, own.bytes, is_one_way, swap);
}

// Every rank whose data `is_read` stages it all. Each folds the first `ranks` ranks, which may be
// none.
Outcome fold_everything(Channel& channel, Caller& caller, Exchange& exchange, int ranks,
                        bool is_read) {
  const Piece& src = exchange.sources[0];
  const Chunks chunks = Chunks::of(channel.chunk_bytes(), src.bytes, true);  // long only in a scan
  for (Range now = chunks.first(); now.at == 0 || now.at < src.bytes; now = chunks.after(now)) {
    const Piece own = src.part(now);
    if (is_read) own.stage(channel.next().room_for(own.bytes));
    if (Outcome outcome = advance(channel, caller, exchange, now.at == 0); outcome != Status::Ok) {
      return outcome;
    }
    if (ranks > 0) {
      const Operands operands(channel, ranks, own.bytes, 0, own);
      fold_into(exchange.targets[0].part(now), exchange.fold, operands.of, ranks);
      // The last rank of a scan is the only reader of the one before it.
      if (!is_read && channel.rank()) {
        swap_loops().take_over(const_cast<char*>(operands.of[channel.rank() - 1]), own.bytes);
      }
    }
  }
  return Status::Ok;
}

Outcome fold_own_piece(Channel& channel, Caller& caller, Exchange& exchange) {
  const int me = channel.rank(), size = channel.size();
  const std::span<const Piece> pieces = exchange.sources;
  // Only ranks that receive get a lane, so a reduce to one root fills the whole chunk.
  const int receivers = static_cast<int>(std::ranges::count_if(pieces, &Piece::bytes));
  const size_t longest = exchange.header.bytes;
  const size_t lane = std::min(longest, lane_bytes(channel.chunk_bytes(), std::max(receivers, 1)));
  const size_t staged_bytes = lane * receivers;

  for (size_t at = 0;;) {
    size_t offset = 0, my_offset = 0;
    for (int rank = 0; rank < size; ++rank) {
      if (pieces[rank].bytes == 0) continue;
      if (rank == me) {
        my_offset = offset;
      } else {
        pieces[rank].part({at, lane}).stage(channel.next().room_for(staged_bytes) + offset);
      }
      offset += lane;
    }
    if (Outcome outcome = advance(channel, caller, exchange, at == 0); outcome != Status::Ok) {
      return outcome;
    }
    const Piece own = pieces[me].part({at, lane});
    const Operands operands(channel, size, staged_bytes, my_offset, own);
    fold_into(exchange.targets[0].part({at, lane}), exchange.fold, operands.of, size);
    for (int rank = 0; rank < size; ++rank) {
      if (rank != me) swap_loops().take_over(const_cast<char*>(operands.of[rank]), own.bytes);
    }
    if ((at += lane) >= longest) return Status::Ok;
  }
}

}  // namespace

Status SharedMemory::allreduce(Exchange& exchange, Caller& caller) {
  const int size = channel_.size();
  const Piece& src = exchange.sources[0];
  if (src.bytes >= direct::kLeastBytes) {
    if (const Outcome outcome = direct::try_allreduce(channel_, caller, exchange)) return *outcome;
  }
  if (src.bytes > kLongWorkBytes) caller.before_long_work();
  return until_all_stage([&] {
    if (size > 1 && src.bytes > fold_everything_limit(size)) {
      return allreduce_by_shares(channel_, caller, exchange);
    }
    if (channel_.is_pair() && src.bytes > kTinyBytes) {
      return fold_with_peer(channel_, caller, exchange, src, src);
    }
    return fold_everything(channel_, caller, exchange, size, size > 1);
  });
}

Status SharedMemory::scan(Exchange& exchange, Caller& caller) {
  if (exchange.header.bytes > kLongWorkBytes) caller.before_long_work();
  const int me = channel_.rank();
  return *fold_everything(channel_, caller, exchange, me + !exchange.exclusive,
                          me + 1 < channel_.size());
}

Status SharedMemory::reduce_scatter(Exchange& exchange, Caller& caller) {
  const int me = channel_.rank();
  const size_t most_bytes = exchange.header.bytes * channel_.size();
  if (most_bytes >= direct::kLeastBytes) {
    if (Outcome outcome = direct::try_reduce_scatter(channel_, caller, exchange)) return *outcome;
  }
  if (most_bytes > kLongWorkBytes) caller.before_long_work();
  return until_all_stage([&] {
    return channel_.is_pair() ? fold_with_peer(channel_, caller, exchange, exchange.sources[me],
                                               exchange.sources[1 - me])
                              : fold_own_piece(channel_, caller, exchange);
  });
}

}  // namespace distops::shm
