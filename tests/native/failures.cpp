// The last rank leaves or is late, and the others must all blame it.

#include <barrier>

#include "ranks.h"

namespace distops::checks {
namespace {

void end_in_failure(int size, Fault fault) {
  std::barrier<> all_named(size);
  on_ranks(size, [&](Channel& channel) {
    const int last = size - 1;
    channel.enter({"barrier"});
    // Or a fast rank could break the channel before rank 0 has named its call.
    all_named.arrive_and_wait();
    if (channel.rank() == last) return fault == Fault::Lost ? channel.close() : void();
    Patient caller;
    Exchange nothing;
    if (fault == Fault::Timeout) channel.timeout = 0.3;
    require(channel.agree(nothing, caller) == Status::Broken, "a broken channel");
    require(channel.failure()->fault == fault, "the fault");
    require(channel.failure()->culprits == std::vector{last}, "the culprit");
    require(channel.activity(0).call == "barrier", "the last call");
  });
}

}  // namespace

void failures() {
  end_in_failure(2, Fault::Lost);
  end_in_failure(3, Fault::Timeout);
  end_in_failure(5, Fault::Lost);
}

}  // namespace distops::checks
