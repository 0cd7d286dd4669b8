// One rank's part of a reduction that goes on over other ranks' elements. Results are numbered in C
// order, which is the same whatever each rank's layout.
#pragma once

#include "kernels/reducer.h"
#include "kernels/view.h"

namespace distops {

struct PartialReduction {
  const Reducer& reducer;
  View x;         // not empty
  uint64_t axes;  // a bitmask

  // Writes the totals of `count` results, unfinished.
  void totals(size_t first, size_t count, char* room) const;
  // Adds the elements behind one result to digits of the reducer's settler.
  void add_digits(size_t result, void* digits) const;
};

}  // namespace distops
