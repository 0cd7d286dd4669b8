// Leaves that are a single int64 or float64, as Python's numbers are. One rank's int may stand
// opposite another's float, and Python's ints do not wrap. So every rank is sent all of them.
#pragma once

#include "comm/operands.h"

namespace distops::python {

inline bool is_number(const Layout& layout) {
  return layout.ndim() == 0 && (layout.code == DType::Int64 || layout.code == DType::Float64) &&
         !layout.on_gpu();
}

// Adds what must be equal of a leaf on all ranks.
inline void sign_leaf(Signature& signature, const Inputs::Leaf& leaf, int free_axis = -1) {
  if (leaf.value || is_number(leaf.buffer)) {
    signature.add(leaf.value ? -1 : -2);
  } else {
    leaf.buffer.sign(signature, free_axis);
  }
}

// Each gives the number leaves their values, and returns whether it made an exchange in which no
// rank had an `out`. If so, the values need no further agreement.
struct NumberCall {
  Call& call;
  Signature signature;
  Inputs& inputs;
  bool has_out;

  // The fold of the first `ranks` ranks. In a scan, each rank asks for another number of them.
  bool fold(ReduceOp op, int ranks, bool is_scan, bool rounds_once = false);
  // Of all ranks. A sum or a mean of floats is the exact one.
  bool fold_exactly(ReduceOp op) { return fold(op, call.size, false, true); }
  // An array with every rank's.
  bool gather();
  // Of a list with an item for each rank: those that the ranks have for this one.
  bool transpose();
};

}  // namespace distops::python
