// Long collectives in which each pair of ranks has data of its own, and folds that need all
// operands in one place. They go a window of every piece at a time, which bounds the scratch.

#include "net/network.h"
#include "shm/copy.h"

namespace distops::net {
namespace {

size_t window_for(int ranks, size_t longest) {
  const size_t most = std::clamp<size_t>((4 << 20) / ranks, 16 << 10, 512 << 10);
  return std::min(most / shm::kLine * shm::kLine, round_up(longest, shm::kLine));
}

}  // namespace

void Network::send_piece(int peer, const Piece& piece, char* room, bool must_copy) {
  if (!must_copy && may_lend(piece)) return post(true, peer, piece.data, piece.bytes, piece.owner);
  piece.read(room);
  post(true, peer, room, piece.bytes);
}

void Network::move_pairwise(Kind kind, const Exchange& exchange) {
  const auto receives = [&](int rank) {
    return exchange.receiver < 0 || rank == exchange.receiver;
  };
  const auto source_for = [&](int peer) {
    return kind == Kind::Alltoall ? exchange.sources[peer]
           : receives(peer)       ? exchange.sources[0]
                                  : Piece();
  };
  const auto bytes_from = [&](int peer) {
    return kind == Kind::Alltoall ? exchange.targets[peer].bytes
                                  : receives(rank_) * headers_[peer].bytes;
  };
  const size_t longest = std::ranges::max(headers_, {}, &Header::bytes).bytes;
  const size_t window = window_for(size_, longest);
  char *const outgoing = reserve(2 * size_ * window), *const incoming = outgoing + size_ * window;

  for (size_t number = 0; number * window < longest; ++number) {
    const Range range{number * window, window};
    SmallVector<int, 8> staged;
    for (int hop = 1; hop < size_; ++hop) {
      const int peer = (rank_ + hop) % size_;
      if (hosts_[peer] == hosts_[rank_]) continue;
      send_piece(peer, source_for(peer).part(range), outgoing + peer * window, exchange.in_place);
      const Piece target = exchange.targets[peer].part(range);
      const size_t bytes = nth_range(bytes_from(peer), window, number).bytes;
      if (target.bytes == bytes && may_lend(target)) {
        post(false, peer, target.data, bytes, target.owner);
      } else {
        post(false, peer, incoming + peer * window, bytes);
        staged.push_back(peer);
      }
    }
    if (channel_) {
      SmallVector<Piece, 8> sources, targets;
      for (int peer : neighbours()) {
        sources.push_back(source_for(peer).part(range));
        targets.push_back(exchange.targets[peer].part(range));
      }
      on_host(
          &shm::SharedMemory::alltoall,
          {.header = {}, .sources = sources, .targets = targets, .in_place = exchange.in_place});
    } else {
      exchange.targets[rank_].part(range).fill_from(source_for(rank_).part(range));
    }
    finish_step();
    for (int peer : staged) exchange.targets[peer].part(range).write(incoming + peer * window);
    look_for_signals();
  }
}

void Network::fold_pairwise(Kind kind, const Exchange& exchange) {
  const auto source_for = [&](int peer) {
    return kind == Kind::ReduceScatter ? exchange.sources[peer]
           : peer >= rank_             ? exchange.sources[0]
                                       : Piece();
  };
  const int ranks = kind == Kind::Scan ? rank_ + !exchange.exclusive : size_;
  const size_t window = window_for(size_, exchange.header.bytes);
  char *const outgoing = reserve(2 * size_ * window), *const incoming = outgoing + size_ * window;

  for (Range range{0, window}; range.at < exchange.header.bytes; range.at += window) {
    const Piece own = source_for(rank_).part(range);
    for (int hop = 1; hop < size_; ++hop) {
      const int peer = (rank_ + hop) % size_;
      if (peer < ranks) post(false, peer, incoming + peer * window, own.bytes);
      send_piece(peer, source_for(peer).part(range), outgoing + peer * window, false);
    }
    finish_step();
    SmallVector<const char*, 8> operands;
    for (int rank = 0; rank < ranks; ++rank) {
      operands.push_back(rank == rank_ ? own.view() : incoming + rank * window);
    }
    if (ranks)
      shm::fold_into(exchange.targets[0].part(range), exchange.fold, operands.data(), ranks);
    look_for_signals();
  }
}

}  // namespace distops::net
