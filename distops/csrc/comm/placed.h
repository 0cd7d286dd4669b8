// Collectives between places that the ranks state, as MPI's are. They make no result, and so are
// one exchange of the transport each.
#pragma once

#include "comm/call.h"

namespace distops::python {

// Folds `sources` into `target`. They are one piece, or in a reduce_scatter one for each rank.
// Returns whether all ranks passed the same `wish`.
bool placed_fold(Call& call, Collective collective, Exchange exchange, const Pieces& sources,
                 const Pieces& target, uint64_t wish = 0);

// Each rank says what it sends to each and what it expects of each, so any lengths can be checked.
class PlacedMove {
 public:
  // An allgather or an alltoall. With a `sender` or a `receiver`, only that rank is one.
  PlacedMove(Call& call, Collective collective, int sender, int receiver)
      : call_(call), collective_(collective), sender_(sender), receiver_(receiver) {}

  // Each begins the next piece, in rank order. `type` is a code of its elements, or 0 for any.
  // An allgather has one source.
  Pieces& source(size_t bytes, uint32_t type);
  Pieces& target(size_t bytes, uint32_t type);
  // For a broadcast: there is no target for the ranks before this one.
  void skip_targets(int rank) { targets_.pad(target_count_ = rank); }

  // Raises MismatchError unless every piece has the length and the type that is expected of it.
  // In place, each target of an alltoall is its source.
  void run(bool in_place);

 private:
  void book(int from, int to, size_t bytes, uint32_t type, int times);

  Call& call_;
  const Collective collective_;
  const int sender_, receiver_;
  Pieces sources_, targets_;
  int source_count_ = 0, target_count_ = 0;
  // Hashes of what is sent, less those of what is expected. Over all ranks each must come to 0.
  uint32_t lengths_ = 0, types_ = 0;
  bool has_any_type_ = false;
};

}  // namespace distops::python
