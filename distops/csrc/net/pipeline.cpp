// Long collectives that cross each link as seldom as possible. The data goes in chunks: while the
// hosts' first ranks have some on the wire, one in each of the team's steps, every host gathers the
// next and hands out the last.

#include <numeric>

#include "net/network.h"

namespace distops::net {
namespace {

using shm::SharedMemory;

// Shorter chunks measured slower. In a large direct team its blocks must be worth a message.
size_t chunk_bytes_for(const Team& team) {
  return std::max<size_t>(1 << 20, size_t{16 << 10} * team.size() * team.is_direct);
}

// For pieces that share a chunk.
size_t window_for(size_t chunk_bytes, size_t pieces) {
  return std::max(chunk_bytes / pieces / shm::kLine, size_t{1}) * shm::kLine;
}

size_t count_of(size_t bytes, size_t window) { return (bytes + window - 1) / window; }

}  // namespace

// All ranks of a host load and store in the same order, though only the first `takes_part`.
void Network::pipeline(const Team& team, const Steps& steps, bool takes_part, size_t chunks,
                       size_t chunk_bytes, const Reduction* reduction, ChunkStep load,
                       ChunkStep store) {
  const size_t depth = steps.size(), slots = std::min(chunks, depth + 2);
  const size_t block = round_up(chunk_bytes, shm::kLine);
  size_t incoming = 0;
  for (const Step& step : steps) incoming += step.folds() * step.receives.size();
  // One host's block may be the whole chunk. Those of all ranks are even, but for their rounding.
  const size_t arriving = &team == &leaders_ ? incoming * block : block + incoming * shm::kLine;
  char* const room = reserve(slots * block + takes_part * arriving);
  std::vector<Chunk> ring(slots);
  const auto begin = [&](size_t number) {
    Chunk& chunk = ring[number % slots];
    chunk.from = chunk.to = chunk.room = room + number % slots * block;
    chunk.from_owner = chunk.to_owner = nullptr;
    chunk.bounds.resize(team.size() + 1);
    load(number, chunk);
  };
  const auto for_each_step = [&](size_t turn, auto visit) {
    char* arrivals = room + slots * block;
    for (size_t at = 0; takes_part && at < depth && at <= turn; ++at) {
      if (turn - at < chunks) visit(steps[at], ring[(turn - at) % slots], arrivals);
    }
  };
  const auto range_of = [](const Chunk& chunk, const Move& move) {
    return Range{chunk.bounds[move.first], chunk.bounds[move.end] - chunk.bounds[move.first]};
  };

  begin(0);
  for (size_t turn = 0; turn + 1 < chunks + depth; ++turn) {
    for_each_step(turn, [&](const Step& step, Chunk& chunk, char*& arrivals) {
      for (const Move& move : step.receives) {
        const Range range = range_of(chunk, move);
        if (step.folds()) {
          post(false, move.peer, std::exchange(arrivals, arrivals + range.bytes), range.bytes);
        } else {
          post(false, move.peer, chunk.to + range.at, range.bytes, chunk.to_owner);
        }
      }
      for (const Move& move : step.sends) {
        const Range range = range_of(chunk, move);
        post(true, move.peer, chunk.from + range.at, range.bytes, chunk.from_owner);
      }
    });
    if (turn >= depth) store(turn - depth, ring[(turn - depth) % slots]);
    if (turn + 1 < chunks) begin(turn + 1);
    finish_step();
    for_each_step(turn, [&](const Step& step, Chunk& chunk, char*& arrivals) {
      if (step.receives.empty()) return;
      if (step.folds()) {
        const Range range = range_of(chunk, step.receives[0]);
        SmallVector<const char*, 8> operands;
        for (int at = 0; at <= std::ssize(step.receives); ++at) {
          operands.push_back(at == step.own_at ? chunk.from + range.at
                                               : std::exchange(arrivals, arrivals + range.bytes));
        }
        reduction->apply(operands.data(), operands.size(), chunk.to + range.at, range.bytes);
      }
      chunk.from = chunk.to, chunk.from_owner = chunk.to_owner;
    });
    look_for_signals();
  }
  store(chunks - 1, ring[(chunks - 1) % slots]);
}

void Network::reduce_on_host(const Piece& operand, char* total, const Reduction& reduction) {
  const Piece whole{total, operand.bytes}, nothing;
  // With more ranks the first would be the only one at work.
  if (channel_->size() > 2) {
    return on_host(
        &SharedMemory::allreduce,
        {.header = {}, .sources = {&operand, 1}, .targets = {&whole, 1}, .fold = reduction.fold()});
  }
  const Piece sources[] = {operand, nothing};
  on_host(&SharedMemory::reduce_scatter, {.header = {},
                                          .sources = sources,
                                          .targets = {leads() ? &whole : &nothing, 1},
                                          .fold = reduction.fold()});
}

void Network::broadcast_on_host(int root, const Piece& source, const Piece& target) {
  const Piece sent = local_rank_ == root ? source : Piece();
  SmallVector<Piece, 8> targets(channel_->size());
  targets[root] = target;
  on_host(&SharedMemory::allgather,
          {.header = {}, .sources = {&sent, 1}, .targets = targets, .sender = root});
}

// Each host's block holds a part for each of its ranks.
void Network::lay_out(Chunk& chunk, FunctionRef<size_t(int)> bytes_of,
                      std::vector<size_t>& offsets) {
  offsets.resize(size_);
  size_t end = chunk.bounds[0] = 0;
  for (int block = 0; block < leaders_.size(); ++block) {
    for (int rank : members_[leaders_.layout[block]]) {
      offsets[rank] = std::exchange(end, end + bytes_of(rank));
    }
    chunk.bounds[block + 1] = end;
  }
}

// Without `in_parts`, all ranks are the team, and each element's operands meet on one of them.
void Network::allreduce_long(const Exchange& exchange, const Reduction* in_parts) {
  if (!in_parts && !everyone_) {
    std::vector<int> ranks(size_);
    std::iota(ranks.begin(), ranks.end(), 0);
    everyone_.emplace(ranks, rank_, true);
  }
  const Team& team = in_parts ? leaders_ : *everyone_;
  const Reduction reduction = in_parts ? *in_parts : Reduction(exchange.fold);
  const bool has_host = in_parts && channel_;
  const Piece &source = exchange.sources[0], &target = exchange.targets[0];
  const size_t growth = reduction.growth(), window = chunk_bytes_for(team) / growth;

  const auto load = [&](size_t number, Chunk& chunk) {
    Piece own = source.part({number * window, window});
    const Piece result = target.part({number * window, window});
    const size_t bytes = own.bytes * growth;
    const size_t share = round_up(count_of(bytes, team.size()), shm::kLine);
    for (int at = 0; at <= team.size(); ++at) chunk.bounds[at] = std::min(bytes, at * share);
    if (growth == 1 && may_lend(result) && (leads() || !has_host)) {
      chunk.to = result.data, chunk.to_owner = result.owner;
    }
    if (!reduction.takes_operands_as_they_are() || (!has_host && !may_lend(own))) {
      reduction.load(own, chunk.room);
      own = {chunk.room, bytes};
    }
    if (has_host) reduce_on_host(own, chunk.to, reduction);
    chunk.from = has_host ? chunk.to : own.data;
    chunk.from_owner = has_host ? chunk.to_owner : own.owner;
  };
  const auto store = [&](size_t number, Chunk& chunk) {
    const Piece result = target.part({number * window, window});
    if (leads() || !has_host) reduction.store(chunk.to, result);
    if (has_host) broadcast_on_host(0, result, leads() ? Piece() : result);
  };
  pipeline(team, team.allreduce, leads() || !has_host, count_of(source.bytes, window),
           std::min(window, source.bytes) * growth, &reduction, load, store);
}

void Network::reduce_scatter_long(const Exchange& exchange, const Reduction& reduction) {
  const std::span<const Piece> sources = exchange.sources;
  const size_t growth = reduction.growth(), lanes = std::ranges::count_if(sources, &Piece::bytes);
  const size_t window = window_for(chunk_bytes_for(leaders_) / growth, lanes);
  const auto part_of = [&](int rank, size_t number) {
    return sources[rank].part({number * window, window});
  };
  std::vector<size_t> offsets;
  const auto find_places = [&](size_t number, Chunk& chunk) {
    lay_out(chunk, [&](int rank) { return part_of(rank, number).bytes * growth; }, offsets);
  };

  const auto load = [&](size_t number, Chunk& chunk) {
    find_places(number, chunk);
    for (int rank = 0; rank < size_; ++rank) {
      reduction.load(part_of(rank, number), chunk.room + offsets[rank]);
    }
    if (channel_) reduce_on_host({chunk.room, chunk.bounds.back()}, chunk.room, reduction);
  };
  const auto store = [&](size_t number, Chunk& chunk) {
    find_places(number, chunk);
    const auto total_for = [&](int rank) {
      return Piece{chunk.room + offsets[rank], part_of(rank, number).bytes * growth};
    };
    if (channel_) {
      SmallVector<Piece, 8> sent(channel_->size()), received(channel_->size());
      for (int at = 1; leads() && at < channel_->size(); ++at)
        sent[at] = total_for(neighbours()[at]);
      if (!leads()) received[0] = total_for(rank_);
      on_host(&SharedMemory::alltoall,
              {.header = {}, .sources = sent, .targets = received, .sender = 0});
    }
    reduction.store(total_for(rank_).data, exchange.targets[0].part({number * window, window}));
  };
  pipeline(leaders_, leaders_.reduce_scatter, leads(), count_of(exchange.header.bytes, window),
           std::min(window, exchange.header.bytes) * lanes * growth, &reduction, load, store);
}

void Network::allgather_long(const Exchange& exchange) {
  const size_t longest = std::ranges::max(headers_, {}, &Header::bytes).bytes;
  const size_t senders = std::ranges::count_if(headers_, &Header::bytes);
  const size_t window = window_for(chunk_bytes_for(leaders_), senders);
  std::vector<size_t> offsets;
  const auto bytes_of = [&](int rank, size_t number) {
    return nth_range(headers_[rank].bytes, window, number).bytes;
  };
  const auto find_places = [&](size_t number, Chunk& chunk) {
    lay_out(chunk, [&](int rank) { return bytes_of(rank, number); }, offsets);
  };

  const auto load = [&](size_t number, Chunk& chunk) {
    find_places(number, chunk);
    const Piece own = exchange.sources[0].part({number * window, window});
    if (!channel_) return own.read(chunk.room + offsets[rank_]);
    SmallVector<Piece, 8> targets;
    for (int rank : neighbours()) {
      targets.push_back({chunk.room + offsets[rank], leads() ? bytes_of(rank, number) : 0});
    }
    on_host(&SharedMemory::allgather,
            {.header = {}, .sources = {&own, 1}, .targets = targets, .receiver = 0});
  };
  const auto store = [&](size_t number, Chunk& chunk) {
    find_places(number, chunk);
    const Piece all{chunk.room, chunk.bounds.back()};
    if (channel_) broadcast_on_host(0, all, leads() ? Piece() : all);
    for (int rank = 0; rank < size_; ++rank) {
      exchange.targets[rank].part({number * window, window}).write(chunk.room + offsets[rank]);
    }
  };
  pipeline(leaders_, leaders_.allgather, leads(), count_of(longest, window),
           std::min(window, longest) * senders, nullptr, load, store);
}

void Network::broadcast_long(const Exchange& exchange, int root) {
  const size_t bytes = headers_[root].bytes, window = chunk_bytes_for(leaders_);
  const bool is_here = hosts_[root] == hosts_[rank_];
  const Piece &source = exchange.sources[0], &target = exchange.targets[root];

  const auto load = [&](size_t number, Chunk& chunk) {
    const Range range = nth_range(bytes, window, number);
    std::ranges::fill(chunk.bounds, range.bytes);
    chunk.bounds[0] = 0;
    const Piece own = source.part(range), result = target.part(range);
    const Piece& known = rank_ == root ? own : result;
    const bool is_lent = known.bytes == range.bytes && may_lend(known);
    if (is_lent)
      chunk.from = chunk.to = known.data, chunk.from_owner = chunk.to_owner = known.owner;
    if (rank_ == root && leads() && !is_lent) own.read(chunk.room);
    if (rank_ == root) result.fill_from(own);
    if (is_here && channel_) {
      const Piece wanted = leads() ? Piece{chunk.to, range.bytes} : result;
      broadcast_on_host(local_rank_of(root), own, rank_ == root ? Piece() : wanted);
    }
  };
  const auto store = [&](size_t number, Chunk& chunk) {
    const Range range = nth_range(bytes, window, number);
    const Piece result = target.part(range), whole{chunk.to, range.bytes};
    if (leads() && rank_ != root) result.fill_from(whole);
    if (!is_here && channel_) broadcast_on_host(0, whole, leads() ? Piece() : result);
  };
  pipeline(leaders_, leaders_.broadcast(hosts_[root]), leads(), count_of(bytes, window),
           std::min(window, bytes), nullptr, load, store);
}

}  // namespace distops::net
