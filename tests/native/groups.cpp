// Two threads of each rank form groups, use them and leave them, so that segments pass from one
// group to the next. Whatever the last one left there, a group must find it blank.

#include <set>
#include <thread>

#include "ranks.h"

namespace distops::checks {
namespace {

std::unique_ptr<Channel> join(const Channel& world, const std::vector<int>& members, uint64_t key) {
  Patient caller;
  std::unique_ptr<Channel> group;
  while (!group) group = world.group(members, key, caller);
  while (!group->absent(caller).empty()) std::this_thread::yield();
  return group;
}

void sum_and_pass_on(Channel& group, uint32_t seed) {
  const int me = group.rank(), size = group.size(), previous = (me + size - 1) % size;
  const size_t count = 1 + seed * 97 % 3000;
  Patient caller;
  SharedMemory transport(group);
  const Array source(4 * count, false), target(4 * count, false);
  fill(source.piece(), values_of(seed + me, count));

  Exchange exchange{.header = {seed, 4 * count},
                    .sources = {&source.piece(), 1},
                    .targets = {&target.piece(), 1},
                    .fold = loops().find_fold(DType::UInt32, ReduceOp::Sum)};
  require(transport.allreduce(exchange, caller) == Status::Ok, "a group's status");
  Values sum(count);
  for (int rank = 0; rank < size; ++rank) {
    std::ranges::transform(sum, values_of(seed + rank, count), sum.begin(), std::plus());
  }
  require(holds(target.piece(), sum.data()), "a group's sum");

  const auto repeat = [&](auto attempt) {
    while (attempt() != Progress::Done) std::this_thread::yield();
  };
  const Envelope sent{seed, 4 * count, Envelope::Content::Array, ""};
  Envelope received;
  repeat([&] { return transport.try_send((me + 1) % size, sent, source.piece(), false, caller); });
  repeat([&] { return transport.probe(previous, received, caller); });
  require(received.tag == seed, "a message of this group, and not of the last");
  repeat([&] { return transport.try_recv(previous, target.piece(), caller); });
  require(holds(target.piece(), values_of(seed + previous, count).data()), "a group's message");
  repeat([&] { return transport.try_send((me + 1) % size, {}, {}, false, caller); });  // never read
}

void form_groups(const Channel& world, int thread) {
  const std::vector<int> choices[] = {{0, 1, 2, 3}, {2, 0}, {2, 1}, {0, 3, 1}};
  constexpr int kRounds = 120;
  std::mt19937 shared(thread), own(2 * world.rank() + thread);
  std::set<const void*> segments;
  size_t joined = 0;
  for (int round = 0; round < kRounds; ++round) {
    const std::vector<int>& members = choices[shared() % std::size(choices)];
    if (!std::ranges::count(members, world.rank())) continue;
    const uint32_t seed = 1 + thread * kRounds + round;
    const std::unique_ptr<Channel> group = join(world, members, Signature().add(seed).value());
    ++joined, segments.insert(&group->segment().header());
    sum_and_pass_on(*group, seed);
    if (round % 5 == 0) group->fail(Fault::Aborted, {group->rank()});
    sometimes_pause(own);
  }
  require(segments.size() < joined / 2, "segments that are used again");
}

}  // namespace

void groups() {
  on_ranks(4,
           [](Channel& world) { on_threads(2, [&](int thread) { form_groups(world, thread); }); });
}

}  // namespace distops::checks
