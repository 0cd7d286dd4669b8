// An operation on two broadcast arrays of any layout.
#pragma once

#include "kernels/view.h"
#include "loops/elementwise.h"

namespace distops {

// The order in which the result's addresses are written. Any order allows threads; the other two
// allow an operand that is the result's memory, shifted to higher or lower addresses respectively.
enum class WriteOrder { Descending = -1, Any, Ascending };

// The operands must broadcast to the shape of `out`. One that shares elements with `out` must be
// `out` itself, or suit `order`.
void elementwise(ElementwiseLoop loop, const View& a, const View& b, const View& out,
                 WriteOrder order);

}  // namespace distops
