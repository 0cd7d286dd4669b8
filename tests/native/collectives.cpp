// Every collective, at sizes around those where its algorithm changes: staged, read from a peer's
// private memory, and on a region. Each rank rewrites or frees its arrays the moment a call
// returns.

#include <sys/mman.h>
#include <unistd.h>

#include "ranks.h"
#include "shm/direct.h"
#include "shm/region.h"

namespace distops::checks {
namespace {

enum Kind { Allreduce, Scan, ReduceScatter, Allgather, Alltoall, Broadcast, Mismatch, kKinds };

// One rank's part in a collective. Its arrays are made of blocks of `block` words.
struct Collective {
  Kind kind;
  int round, me, size;
  size_t block;

  size_t source_bytes() const { return 4 * block * (kind == Allgather ? 1 : size); }
  size_t target_bytes() const { return 4 * block * (kind == ReduceScatter ? 1 : size); }
  int root() const { return round % size; }
  Values input(int rank) const { return values_of(round * size + rank, source_bytes() / 4); }

  std::vector<Piece> cut(const Piece& whole) const {
    std::vector<Piece> blocks;
    for (int rank = 0; rank < size; ++rank)
      blocks.push_back(whole.part({rank * block * 4, block * 4}));
    return blocks;
  }

  [[gnu::no_sanitize_thread]] Values expected() const {
    if (kind == Broadcast) return input(root());
    Values result(target_bytes() / 4);
    const bool moves = kind == Allgather || kind == Alltoall;
    const size_t count = moves ? block : result.size();
    for (int rank = 0; kind != Mismatch && rank < (kind == Scan ? me + 1 : size); ++rank) {
      const Values theirs = input(rank);
      const uint32_t* const from =
          theirs.data() + (kind == ReduceScatter || kind == Alltoall ? me * block : 0);
      uint32_t* const to = result.data() + (moves ? rank * block : 0);
      for (size_t at = 0; at < count; ++at) to[at] += from[at];
    }
    return result;
  }

  void check(Transport& transport, const Piece& source, const Piece& target) const {
    fill(source, input(me));
    std::vector<Piece> sources{source}, targets{target};
    if (kind == ReduceScatter || kind == Alltoall) sources = cut(source);
    if (kind == Allgather || kind == Alltoall) targets = cut(target);
    if (kind == Broadcast) {
      if (me != root()) sources[0] = {};
      targets.assign(size, {});
      targets[root()] = target;
    }
    const Signature signature = Signature().add(round).add(kind == Mismatch && me == 0);
    Exchange exchange{.header = {signature.value(), sources[0].bytes},
                      .sources = sources,
                      .targets = targets,
                      .fold = loops().find_fold(DType::UInt32, ReduceOp::Sum),
                      .sender = kind == Broadcast ? root() : -1};
    constexpr Status (Transport::* kMethods[kKinds])(Exchange&, Caller&) = {
        &Transport::allreduce, &Transport::scan,     &Transport::reduce_scatter,
        &Transport::allgather, &Transport::alltoall, &Transport::allgather,
        &Transport::allreduce};
    Patient caller;
    const Status status = (transport.*kMethods[kind])(exchange, caller);
    require(status == (kind == Mismatch ? Status::Disagreed : Status::Ok), "the status");
    require(holds(target, expected().data()), "a collective's result");
  }
};

void on_private_arrays(Channel& channel) {
  const int size = channel.size();
  SharedMemory transport(channel);
  std::mt19937 shared(size), own(channel.rank());
  const std::vector<size_t> edges = thresholds(size);
  for (int round = 0; round < 8 * kKinds; ++round) {
    const size_t block = shared() % (2 * edges[shared() % edges.size()] / 4 / size + 2);
    const Collective call{static_cast<Kind>(round % kKinds), round, channel.rank(), size, block};
    const Array source(call.source_bytes(), own() % 4 == 0);
    const Array target(call.target_bytes(), own() % 4 == 0);
    sometimes_pause(own);
    call.check(transport, source.piece(), target.piece());
  }
}

// In the second round the system stops allowing it, part of the way through.
void on_arrays_that_peers_read(Channel& channel) {
  SharedMemory transport(channel);
  for (int round = 0; round < 2; ++round) {
    const Collective call{Alltoall, round, channel.rank(), channel.size(),
                          kSingleCopyBytes / 4 + 5};
    const Array source(call.source_bytes(), false),
        target(call.target_bytes(), channel.rank() == 1);
    const uint64_t before = direct::calls;
    if (round == 1 && channel.rank() == 0) reads_allowed = 1;
    barrier(channel);
    call.check(transport, source.piece(), target.piece());
    require((direct::calls > before) == (round == 0), "one copy, while it is allowed");
    barrier(channel);
  }
}

// In some rounds rank 0's array is private, so that the others' offers come to nothing.
void on_a_region(Channel& channel) {
  const int me = channel.rank(), size = channel.size(), fd = memfd_create("region", 0);
  const size_t block = direct::kLeastBytes / 4 + 5, bytes = 4 * block * size;
  const auto region = std::make_shared<Region>(fd, 1, me, size, bytes);
  close(fd);
  SharedMemory transport(channel);
  const Array unshared(bytes, false), result(bytes, false);
  int round = 0;
  for (const bool is_mixed : {false, true, false}) {
    const Piece source = is_mixed && me == 0 ? unshared.piece() : Piece{region->data(), bytes};
    const uint64_t before = direct::calls;
    Collective{Allreduce, round++, me, size, block}.check(transport, source, source);
    require(is_mixed || direct::calls > before, "a call on a region that stages nothing");
    for (const Kind kind : {Allreduce, ReduceScatter, Allgather, Alltoall, Broadcast}) {
      const Collective call{kind, round++, me, size, block};
      call.check(transport, source.part({0, call.source_bytes()}),
                 result.piece().part({0, call.target_bytes()}));
    }
  }
}

}  // namespace

void collectives() {
  for (const int size : {2, 3, 5}) {
    on_ranks(size, [](Channel& channel) {
      on_private_arrays(channel);
      on_a_region(channel);
      if (channel.size() > 2 && channel.size() < 5) on_arrays_that_peers_read(channel);
    });
  }
}

}  // namespace distops::checks
