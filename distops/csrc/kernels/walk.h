// The order in which a local reduction goes through an array.
#pragma once

#include "kernels/view.h"

namespace distops {

struct Dim {
  intptr_t length, stride, out_stride;
};

struct Offsets {
  intptr_t in = 0, out = 0;
};

// Innermost first.
class Dims {
 public:
  Dims() {}  // leaves the array unset, which a small call would notice
  void add(Dim dim);
  void merge_neighbours();
  Dim take(int which);
  int longest() const;

  bool empty() const { return count_ == 0; }
  const Dim& operator[](int which) const { return dims_[which]; }
  size_t volume() const;
  Offsets locate(size_t index) const;
  // The innermost dimension, as long as the input alone would let it grow.
  Dim innermost_of_input() const;

 private:
  Dim dims_[kMaxDims];
  int count_ = 0;
};

// The loops work on two dimensions: `run`, which is reduced, and `tile`, which is kept. The choice
// of `run` and `by_columns` decides a sum's bits, so it looks at nothing but the input's layout.
struct Walk {
  // `out` has the kept dimensions, or all of them with length 1 for those in the bitmask `axes`.
  Walk(const View& x, uint64_t axes, const View& out);

  Dim run, tile;
  Dims other_reduced, other_kept;
  bool by_columns;  // vectors lie along the tile, not along the run
};

}  // namespace distops
