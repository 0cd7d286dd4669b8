// Checks the subject that its argument names. In "race" two ranks write one slot, to show that the
// sanitizer would notice.

#include <cstdio>
#include <map>
#include <thread>

#include "loops/swap.h"
#include "ranks.h"

// Only the baseline's loops are built.
namespace distops {
const Loops avx2::kLoops{}, avx512::kLoops{};
const SwapLoops avx2::kSwapLoops{}, avx512::kSwapLoops{};
}  // namespace distops

namespace distops::checks {
namespace {

void write_one_slot(Channel& channel) {
  volatile char* const data = channel.segment().slot(1, 0).data;
  barrier(channel);
  // The sanitizer misses two writes made at one instant. So they take turns, through relaxed
  // operations, which it counts as no order.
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

void race() { on_ranks(2, write_one_slot); }

}  // namespace
}  // namespace distops::checks

int main(int argc, char** argv) {
  using namespace distops::checks;
  const std::map<std::string_view, void (*)()> subjects = {
      {"collectives", collectives}, {"failures", failures}, {"groups", groups},
      {"messages", messages},       {"pieces", pieces},     {"race", race}};
  require(argc == 2 && subjects.contains(argv[1]), "the name of one subject");
  distops::use_instruction_set("baseline");
  subjects.at(argv[1])();
  std::puts("the results were right");
}
