// The contiguous loops of elementwise().
#pragma once

#include <cstddef>
#include <cstdint>

#include "isa.h"

namespace distops {

// ElementWiseOperation.
enum class ElementwiseOp {
  Sum,
  Prod,
  Max,
  Min,
  Sub,
  Div,
  Pow,
  FloorDiv,
  And,
  Or,
  Xor,
  Equal,
  Greater,
  Less,
};

constexpr size_t kElementwiseBlock = 64;

struct ElementwiseInput {
  const char* data;
  size_t step;  // an element's bytes, or 0 if `data` is one block of copies of a constant
};

// `out` may be an operand, but may not overlap one in part.
using ElementwiseLoop = void (*)(ElementwiseInput a, ElementwiseInput b, char* out, size_t count);

// Writes each of `count` elements, `stride` bytes apart, `times` times over. It may write up to
// kRepeatOverrun bytes more.
using Repeat = void (*)(char* dst, const char* src, intptr_t stride, size_t count, size_t times);
constexpr size_t kRepeatOverrun = 64;

struct ElementwiseLoops {
  ElementwiseLoop (*find)(DType, ElementwiseOp);  // null where it is not defined on the dtype
  Repeat (*find_repeat)(DType);                   // null for elements of over 8 bytes
  // Runs `loop`, writing past the caches without first reading the lines that it replaces. Other
  // threads see the result only after finish_streaming().
  void (*stream)(ElementwiseLoop loop, ElementwiseInput a, ElementwiseInput b, char* out,
                 size_t out_itemsize, size_t count);
  void (*finish_streaming)();
};

DISTOPS_DECLARE_LOOPS(ElementwiseLoops, kElementwiseLoops, elementwise_loops)

}  // namespace distops
