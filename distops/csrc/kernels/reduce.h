// Local reductions over any axes and layout.
#pragma once

#include "kernels/reducer.h"
#include "kernels/view.h"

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
};

// Rounds half to even and saturates. NaN gives -128.
int8_t quantize(float value, float scale);

void reduce(const Reduction& reduction);

}  // namespace distops
