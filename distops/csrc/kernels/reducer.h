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

constexpr size_t kMostDigitBytes = 1088;

// An exact sum's `finish` leaves open the results that it cannot be sure of. They are summed again,
// in digits (digits.h).
struct Settler {
  size_t digit_bytes;
  size_t (*find_open)(const char* results, size_t from, size_t count);  // `count` if none is
  void (*add)(void* digits, const char* elements, intptr_t stride, size_t count);
  void (*round)(char* result, void* digits, size_t volume);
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
  const Settler* settler = nullptr;
};

// Each gives null where the operation is not defined on the dtype.
using FindReducer = const Reducer* (*)(DType, ReduceOp, size_t volume);
using FindSearcher = const Reducer* (*)(DType, bool largest);  // its results are int32 indices

DISTOPS_DECLARE_LOOPS(FindReducer, kFindReducer, reducer_finder)
DISTOPS_DECLARE_LOOPS(FindReducer, kFindExactReducer, exact_reducer_finder)
DISTOPS_DECLARE_LOOPS(FindSearcher, kFindSearcher, searcher_finder)

}  // namespace distops
