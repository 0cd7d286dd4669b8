// What transport/shm_mailbox.py is made of. Rings takes only checked ranks and contiguous arrays.

#include "shm/mailbox.h"

#include <climits>

#include "python/caller.h"
#include "python/ndarray.h"
#include "python/pieces.h"

namespace distops::python {
namespace {

using shm::Mailbox;

shm::Piece text_of(const nb::bytes& text) { return {const_cast<char*>(text.c_str()), text.size()}; }

struct KeepsGil final : shm::Caller {
  void before_long_work() override {}
  bool wants_to_stop() override { return false; }
};

// Short, plain arrays straight from the user's arguments. It moves a letter whole, under the GIL,
// or declines having done nothing. `label_for` and `room_for` are Python and may let other threads
// run, so the state of the rings is looked at after them.
class ExpressLetters {
 public:
  ExpressLetters(shm::Channel& channel, Mailbox& mailbox, nb::object label_for, nb::object room_for)
      : channel_(channel), mailbox_(mailbox), label_for_(label_for), room_for_(room_for) {}

  // A bad `src` must stop the send too.
  bool send(nb::handle object, nb::handle dst_object, nb::handle src, nb::handle tag) {
    const std::optional<Plain> x = Plain::from(object);
    const std::optional<int> dst = peer(dst_object);
    if (!x || !dst || !(src.is_none() || peer(src)) || !int_below(tag, INT_MAX)) return false;
    const nb::bytes label = label_of(object, tag);
    if (!may_move() || !mailbox_.fits_at_once(*dst, label.size(), x->bytes)) return false;
    KeepsGil caller;
    return mailbox_.send(*dst, text_of(label), {x->data, x->bytes}, caller);
  }

  nb::object recv(nb::handle src_object, nb::handle tag, nb::handle out) {
    const std::optional<int> src = peer(src_object);
    if (!src || !int_below(tag, INT_MAX) || !may_move()) return declined();
    if (!out.is_none() && !Plain::writable(out)) return declined();
    const nb::bytes expected = out.is_none() ? nb::bytes("") : label_of(out, tag);
    PythonCaller waiter;
    const bool has_come = mailbox_.expect(*src, waiter);
    waiter.hold_gil();  // even declining changes a reference count
    if (!has_come || !may_move()) return declined();

    const uint64_t place = mailbox_.bytes_read(*src);
    const std::optional<std::string> label = mailbox_.peek(*src);
    if (!label) return declined();
    nb::object room = nb::borrow(out);
    if (out.is_none()) {
      room = room_for_(nb::bytes(label->data(), label->size()), tag);
      if (room.is_none()) return declined();
    } else if (*label != std::string_view(expected.c_str(), expected.size())) {
      return declined();
    }
    const shm::Piece data = bytes_of(room);
    if (!may_move() || mailbox_.bytes_read(*src) != place ||
        !mailbox_.came_at_once(*src, label->size(), data.bytes)) {
      return declined();
    }
    KeepsGil caller;
    mailbox_.open(*src, caller);
    mailbox_.receive(*src, data, caller);
    return room;
  }

  bool allowed = true;

 private:
  bool may_move() const { return allowed && channel_.usable(); }

  std::optional<int> peer(nb::handle object) const {
    const std::optional<int> rank = int_below(object, channel_.size());
    return rank == channel_.rank() ? std::nullopt : rank;
  }

  nb::bytes label_of(nb::handle array, nb::handle tag) const {
    return nb::borrow<nb::bytes>(label_for_(tag, array.attr(dtype_), array.attr(shape_)));
  }

  shm::Channel& channel_;
  Mailbox& mailbox_;
  const nb::object label_for_, room_for_;
  const nb::object dtype_ = nb::steal(PyUnicode_InternFromString("dtype"));
  const nb::object shape_ = nb::steal(PyUnicode_InternFromString("shape"));
};

}  // namespace

void bind_mailbox(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<ExpressLetters>(module, "ExpressLetters")
      .def(nb::init<shm::Channel&, Mailbox&, nb::object, nb::object>(), nb::keep_alive<1, 3>())
      .def_rw("allowed", &ExpressLetters::allowed)
      .def("send", &ExpressLetters::send, any, any, any, any)
      .def("recv", &ExpressLetters::recv, any, any, any);

  nb::class_<Mailbox>(module, "Rings")
      .def(nb::init<shm::Channel&>(), nb::keep_alive<1, 2>())
      .def("send",
           [](Mailbox& mailbox, int dst, const nb::bytes& label, nb::handle data) {
             PythonCaller caller;
             return mailbox.send(dst, text_of(label), bytes_of(data), caller);
           })
      .def("open",
           [](Mailbox& mailbox, int src) -> nb::object {
             PythonCaller caller;
             const std::optional<std::string> label = mailbox.open(src, caller);
             caller.hold_gil();
             if (!label) return nb::none();
             return nb::bytes(label->data(), label->size());
           })
      .def("receive",
           [](Mailbox& mailbox, int src, nb::handle data) {
             PythonCaller caller;
             return mailbox.receive(src, bytes_of(data), caller);
           })
      .def("chimes", &Mailbox::chimes)
      .def("wait", [](Mailbox& mailbox, uint32_t heard, bool spin_first) {
        PythonCaller caller;
        return mailbox.wait(heard, spin_first, caller);
      });
}

}  // namespace distops::python
