// The vector loops of one local reduction. kernels/reduce.cpp cuts an array into leaves for them.
#pragma once

#include <cstdint>

#include "isa.h"

namespace distops {

constexpr size_t kMaxTile = 2048;  // results that are worked on together
constexpr size_t kShortRun = 64;   // runs under this length must follow one another with no gap

// A piece of the work: `length` elements for each of `count` results.
struct Leaf {
  const char* data;
  intptr_t stride;  // from one run, or one row, to the next
  size_t count, length;
  size_t first;  // the index of its first element along the reduced dimension
};

struct Reducer {
  size_t accumulator_bytes;
  size_t longest_run, most_rows;  // in a leaf. They fix the shape of a sum's tree.
  // Each result's elements are contiguous.
  void (*runs)(const Leaf& leaf, void* totals);
  // Each row is contiguous, and has one element for each result.
  void (*columns)(const Leaf& leaf, void* totals);
  void (*combine)(void* earlier, const void* later, size_t count);
  void (*finish)(char* results, const void* totals, size_t count, size_t volume);
};

// Each gives null where the operation is not defined on the dtype.
using FindReducer = const Reducer* (*)(DType, ReduceOp, size_t volume);
using FindSearcher = const Reducer* (*)(DType, bool largest);  // its results are int32 indices

DISTOPS_DECLARE_LOOPS(FindReducer, kFindReducer, reducer_finder)
DISTOPS_DECLARE_LOOPS(FindSearcher, kFindSearcher, searcher_finder)

}  // namespace distops
