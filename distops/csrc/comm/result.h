// One array of a call's result: the user's `out`, or a new one.
#pragma once

#include "comm/call.h"
#include "comm/tree.h"

namespace distops::python {

// `expect` it, `allocate`, exchange, and `deliver`. Only the last two write anything.
struct Result {
  Buffer target;        // what a transport fills
  nb::handle out;       // null for a new array
  nb::object indirect;  // the array of `out`, where `target` stands in for it

  void expect(Call& call, const Layout& layout, nb::handle given, Buffer::Use use,
              Label label = name_out) {
    if (given.is_none()) return void(static_cast<Layout&>(target) = layout);
    if (!out) target.read(out = given, use, label);
    target.check_fits(layout, given, label);
    if (target.on_gpu()) call.note_gpu_array(target, label);
  }
  // Spares reading `out` if it is the input, which for a tensor takes calls into PyTorch.
  void expect_like(Call& call, const Buffer& input, nb::handle given, Buffer::Use use,
                   Label label = name_out) {
    if (given.is(input.owner) && input.code) out = given, target = input;
    expect(call, input, given, use, label);
  }

  // Reads `out` before the layout is known. Returns whether it could be filled where it lies.
  bool foresee(nb::handle given) {
    if (given.is_none() || Tree::is_container(given)) return false;
    target.read(out = given, Buffer::Use::MoveInto, name_out);
    return !target.is_indirect && !target.on_gpu() && target.unfit(target) == Unfit::No;
  }

  // Copies an input that the result could overwrite before it is read.
  template <class IsInPlace>
  void protect(Call& call, Buffer& input, IsInPlace is_in_place) const {
    if (out && target.may_overlap(input) && !is_in_place()) detach(call, input);
  }
  static void detach(Call& call, Buffer& input) {
    if (input.on_gpu()) call.place(input.kind);
    input.detach();
  }

  void allocate(Call& call) {
    if (target.on_gpu()) call.place(target.kind);
    if (target.is_indirect) indirect = target.owner;
    if (!out || indirect) target.allocate();
  }

  bool is_a_tensor() const {
    return out && (target.kind == Kind::Tensor || target.kind == Kind::CudaTensor);
  }
  void write_back() const {
    if (indirect) copy_array(indirect, target.owner);
  }
  nb::object deliver() const {
    if (!out) return target.in_kind();
    write_back();
    if (is_a_tensor()) mark_written(out);
    return nb::borrow(out);
  }
};

inline void read_input(Call& call, Buffer& buffer, nb::handle x, Buffer::Use use,
                       Label label = name_x) {
  buffer.read(x, use, label);
  if (buffer.on_gpu()) call.note_gpu_array(buffer, label);
}

}  // namespace distops::python
