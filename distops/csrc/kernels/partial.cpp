#include "kernels/partial.h"

#include <algorithm>

#include "kernels/reduce.h"

namespace distops {

// A range of results is a few boxes. Each has whole inner dimensions, and a stretch of one more.
void PartialReduction::totals(size_t first, size_t count, char* room) const {
  intptr_t shape[kMaxDims], out_strides[kMaxDims];
  const size_t ndim = x.shape.size();
  while (count) {
    View box = x;
    box.shape = {shape, ndim};
    size_t results = 1, rest = first;
    bool may_grow = true;
    for (size_t dim = ndim; dim-- > 0;) {
      shape[dim] = x.shape[dim];
      out_strides[dim] = results * reducer.accumulator_bytes;
      if (axes >> dim & 1) continue;
      const intptr_t index = rest % x.shape[dim];
      rest /= x.shape[dim];
      box.data += index * x.strides[dim];
      shape[dim] = may_grow ? std::min<size_t>(x.shape[dim] - index, count / results) : 1;
      may_grow &= shape[dim] == x.shape[dim];
      results *= shape[dim];
    }
    const View out{room, x.dtype, box.shape, {out_strides, ndim}, false, true};
    reduce({.reducer = reducer, .x = box, .axes = axes, .out = out, .keeps_totals = true});
    first += results, count -= results, room += results * reducer.accumulator_bytes;
  }
}

void PartialReduction::add_digits(size_t result, void* digits) const {
  const char* elements = x.data;
  Dims reduced;
  for (int dim = x.ndim(); dim-- > 0;) {
    if (axes >> dim & 1) {
      reduced.add({x.shape[dim], x.strides[dim], 0});
    } else {
      elements += static_cast<intptr_t>(result % x.shape[dim]) * x.strides[dim];
      result /= x.shape[dim];
    }
  }
  reduced.merge_neighbours();
  const bool is_short = !reduced.empty() && reduced[0].length < static_cast<intptr_t>(kShortRun);
  const Dim run = reduced.take(is_short ? reduced.longest() : 0);
  distops::add_digits(*reducer.settler, x, elements, run, reduced, digits);
}

}  // namespace distops
