// Local reductions over any axes and layout.
#pragma once

#include "kernels/reducer.h"
#include "kernels/walk.h"

namespace distops {

struct Reduction {
  const Reducer& reducer;
  View x;         // not empty
  uint64_t axes;  // a bitmask
  View out;       // apart from x
  // If not 0, x and out are int8 at this scale, and the reducer is float32's.
  float scale = 0;
  // If not null, out is a fresh array of indices, and this one of its shape gets x's values there.
  char* values = nullptr;
  // If set, the elements of `out` are the reducer's totals, and it has x's number of dimensions.
  bool keeps_totals = false;
};

// Rounds half to even and saturates. NaN gives -128.
int8_t quantize(float value, float scale);

void reduce(const Reduction& reduction);

// Adds one result's elements of `x`: a `run` at each place of `others`, from `first` on.
void add_digits(const Settler& settler, const View& x, const char* first, Dim run,
                const Dims& others, void* digits);

}  // namespace distops
