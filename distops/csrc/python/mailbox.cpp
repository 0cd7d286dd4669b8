// Called by transport/shm_mailbox.py, with checked ranks and contiguous arrays.

#include "shm/mailbox.h"

#include "python/caller.h"
#include "python/pieces.h"

namespace distops::python {

void bind_mailbox(nb::module_& module) {
  using shm::Mailbox;
  nb::class_<Mailbox>(module, "Rings")
      .def(nb::init<shm::Channel&>(), nb::keep_alive<1, 2>())
      .def("send",
           [](Mailbox& mailbox, int dst, const nb::bytes& label, nb::handle data) {
             PythonCaller caller;
             return mailbox.send(dst, {const_cast<char*>(label.c_str()), label.size()},
                                 bytes_of(data), caller);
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
