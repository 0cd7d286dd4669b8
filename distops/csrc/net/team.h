// Who sends what to whom, among the ranks that stand for their hosts. It moves no data.
//
// The data is a row of blocks, one for each member. A few members exchange them directly. More use
// recursive halving and doubling, in which those beyond a power of two leave the work to a partner.
#pragma once

#include <vector>

namespace distops::net {

struct Move {
  int peer;
  int first, end;  // blocks
};

struct Step {
  std::vector<Move> sends, receives;
  // If it folds, the place of this member's own blocks among those that it receives.
  int own_at = -1;

  bool folds() const { return own_at >= 0; }
};

using Steps = std::vector<Step>;

class Team {
 public:
  // `me` is a place in `ranks`, whose order is that of the fold.
  Team(std::vector<int> ranks, int me, bool is_direct);

  int size() const { return static_cast<int>(ranks_.size()); }
  Steps broadcast(int root) const;

  const bool is_direct;
  std::vector<int> layout;  // the member of each block
  // In `exchange` all blocks go at once, and all members fold everything. It has the fewest steps.
  Steps exchange, reduce_scatter, allgather, allreduce;

 private:
  void plan_direct();
  void plan_halving();

  const std::vector<int> ranks_;
  const int me_;
};

}  // namespace distops::net
