// Runs the shared-memory protocol between threads, where ThreadSanitizer can watch it.
// With the argument "race" two ranks write one slot, to show that the sanitizer would notice.

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <barrier>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>

#include "shm/direct.h"
#include "shm/move.h"
#include "shm/reductions.h"
#include "shm/region.h"
#include "shm/tuning.h"

using namespace distops;
using namespace distops::shm;

namespace {

void* shared_mapping;
alignas(1 << 16) char region_mapping[4 << 20];

struct Patient final : Caller {
  void before_long_work() override {}
  bool wants_to_stop() override { return false; }
};

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::exit(1);
}

using Values = std::vector<uint32_t>;

uint32_t value(int round, int rank, size_t at) {
  return static_cast<uint32_t>((at + 1) * 2654435761u * (rank + 1) + round * 40503u);
}

uint32_t sum(int round, int ranks, size_t at) {
  uint32_t total = 0;
  for (int rank = 0; rank < ranks; ++rank) total += value(round, rank, at);
  return total;
}

char* bytes_of(Values& values) { return reinterpret_cast<char*>(values.data()); }

std::vector<Piece> cut(Values& values, int pieces) {
  const size_t bytes = values.size() / pieces * 4;
  std::vector<Piece> all;
  for (int i = 0; i < pieces; ++i) all.push_back({bytes_of(values) + i * bytes, bytes});
  return all;
}

enum Kind { Allreduce, Scan, ReduceScatter, Allgather, Alltoall, Broadcast, Mismatch, kKinds };

void one_collective(Channel& channel, int round, Kind kind, size_t piece) {
  Patient caller;
  const int me = channel.rank(), size = channel.size();
  Values src(kind == Allgather ? piece : piece * size);
  Values dst(kind == ReduceScatter ? piece : piece * size);
  for (size_t at = 0; at < src.size(); ++at) src[at] = value(round, me, at);
  const uint64_t signature =
      Signature().add(round).add(kind == Mismatch && me == 0).on(Route::General);
  const Folding folding{signature, loops().find_fold(DType::UInt32, ReduceOp::Sum), bytes_of(src),
                        bytes_of(dst), src.size() * 4};

  Status status;
  if (kind == Allreduce || kind == Mismatch) {
    status = allreduce(channel, caller, folding);
  } else if (kind == Scan) {
    status = scan(channel, caller, folding, me + 1);
  } else if (kind == ReduceScatter) {
    std::vector<size_t> bounds;
    for (int rank = 0; rank <= size; ++rank) bounds.push_back(rank * piece * 4);
    status = reduce_scatter(channel, caller, folding, bounds);
  } else if (kind == Broadcast) {
    const Piece outgoing = me == round % size ? cut(src, 1)[0] : Piece{};
    std::vector<Piece> incoming(size);
    incoming[round % size] = cut(dst, 1)[0];
    Move move(channel, caller, {&outgoing, 1});
    status = move.begin(signature);
    if (status == Status::Ok) status = move.finish(incoming);
  } else {
    const std::vector<Piece> outgoing = cut(src, kind == Alltoall ? size : 1);
    Move move(channel, caller, outgoing);
    status = move.begin(signature);
    if (status == Status::Ok) status = move.finish(cut(dst, size));
  }
  require(status == (kind == Mismatch ? Status::Disagreed : Status::Ok), "the status");

  const auto expected = [&](size_t at) -> uint32_t {
    const int sender = static_cast<int>(at / piece);
    switch (kind) {
      case Allreduce:
        return sum(round, size, at);
      case Scan:
        return sum(round, me + 1, at);
      case ReduceScatter:
        return sum(round, size, me * piece + at);
      case Allgather:
        return value(round, sender, at % piece);
      case Alltoall:
        return value(round, sender, me * piece + at % piece);
      case Broadcast:
        return value(round, round % size, at);
      default:
        return 0;
    }
  };
  for (size_t at = 0; at < dst.size(); ++at) require(dst[at] == expected(at), "the result");
}

void many_collectives(Channel& channel) {
  std::mt19937 shared(channel.size()), own(channel.rank());
  const std::vector<size_t> edges = thresholds(channel.size());
  for (int round = 0; round < 90; ++round) {
    const Kind kind = static_cast<Kind>(shared() % kKinds);
    const size_t piece = shared() % (2 * edges[shared() % edges.size()] / 4 / channel.size() + 2);
    if (own() % 16 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(own() % 4));
    one_collective(channel, round, kind, piece);
  }
}

// Each rank rewrites its array the moment a call returns. In some rounds rank 0's is private.
void collectives_on_a_region(Channel& channel) {
  Patient caller;
  const int me = channel.rank(), size = channel.size(), fd = memfd_create("region", 0);
  const size_t piece = direct::kLeastBytes / 4 + 5, length = piece * size;
  const Region region(fd, 1, me, size, length * 4);
  close(fd);
  std::vector<size_t> bounds;
  for (int rank = 0; rank <= size; ++rank) bounds.push_back(rank * piece * 4);
  Values unshared(length), result(length);

  enum { InPlace, Apart, Scattered, Pulled, kWays };
  for (int round = 0; round < 3 * kWays; ++round) {
    const int way = round % kWays;
    const bool mixed = round / kWays == 1 && way != Pulled;
    char* const src = mixed && me == 0 ? bytes_of(unshared) : region.data();
    auto* const x = reinterpret_cast<uint32_t*>(src);
    for (size_t at = 0; at < length; ++at) x[at] = value(round, me, at);
    const Folding call{Signature().add(round).on(Route::General),
                       loops().find_fold(DType::UInt32, ReduceOp::Sum), src,
                       way == InPlace ? src : bytes_of(result), length * 4};
    const direct::Outcome outcome =
        way == Pulled
            ? direct::pull(channel, caller, {call.signature, {src, piece * 4}}, cut(result, size))
        : way == Scattered ? reduce_scatter(channel, caller, call, bounds)
                           : allreduce(channel, caller, call);
    require(outcome == Status::Ok, "the status on a region");
    for (size_t at = 0; at < (way == Scattered ? piece : length); ++at) {
      const uint32_t expected = way == Pulled
                                    ? value(round, static_cast<int>(at / piece), at % piece)
                                    : sum(round, size, (way == Scattered) * me * piece + at);
      require((way == InPlace ? x[at] : result[at]) == expected, "the result on a region");
    }
  }
}

// The last rank leaves or is late, and the others must all blame it.
void end_in_failure(Channel& channel, Fault fault, std::barrier<>& done) {
  const int last = channel.size() - 1;
  channel.enter({"barrier"});
  // Or a fast rank could break the channel before rank 0 has named its call.
  done.arrive_and_wait();
  if (channel.rank() < last) {
    Patient caller;
    if (fault == Fault::Timeout) channel.timeout = 0.5;
    require(channel.agree({}, caller) == Status::Broken, "a broken channel");
    require(channel.failure()->fault == fault, "the fault");
    require(channel.failure()->culprits == std::vector{last}, "the culprit");
    require(channel.activity(0).call == "barrier", "the last call");
  } else if (fault == Fault::Lost) {
    channel.close();
  }
  done.arrive_and_wait();
}

void race(Channel& channel) {
  Patient caller;
  volatile char* const data =
      channel.rank() ? channel.next().data : channel.next().data + 2 * sizeof(Slot);
  channel.step(caller);
  // The sanitizer misses two writes made at one instant, and one that a rank's leaving orders
  // before the other. So they take turns, through relaxed operations, which it counts as no order.
  static std::atomic<int> turn;
  const auto await_turn = [](int wanted) {
    while (turn.load(std::memory_order_relaxed) < wanted) std::this_thread::yield();
  };
  turn.fetch_add(1, std::memory_order_relaxed);
  await_turn(2 + channel.rank());
  *data = 1;
  turn.fetch_add(1, std::memory_order_relaxed);
  await_turn(4);
}

template <class Work>
void on_ranks(int size, bool crowded, Work work) {
  shared_mapping = std::aligned_alloc(kPage, round_up(Segment::bytes(size), kPage));
  std::memset(shared_mapping, 0, Segment::bytes(size));
  std::vector<std::thread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([=] {
      // As if the ranks' caches differed.
      Channel channel(-1, rank, size, best_chunk_bytes() >> rank % 2);
      channel.crowded = crowded;
      channel.timeout = 60;
      work(channel);
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::free(shared_mapping);
}

}  // namespace

extern "C" void* __wrap_mmap(void*, size_t, int, int flags, int, off_t) {
  return flags & MAP_ANONYMOUS ? region_mapping : shared_mapping;
}
extern "C" int __wrap_munmap(void*, size_t) { return 0; }

int main(int argc, char**) {
  if (argc > 1) {
    on_ranks(2, true, race);
    return 0;
  }
  for (int size : {2, 3, 5}) {
    std::barrier<> done(size);
    on_ranks(size, size > 3, [&](Channel& channel) {
      many_collectives(channel);
      collectives_on_a_region(channel);
      end_in_failure(channel, size == 3 ? Fault::Timeout : Fault::Lost, done);
    });
  }
  std::puts("the protocol's results were right");
}
