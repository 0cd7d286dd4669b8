#include "comm/interruption.h"

namespace distops::python {
namespace {

// Handlers run wherever the core calls Python. Only they are passed the frame that lies beneath.
bool is_a_handlers(PyFrameObject* frame) {
  const nb::object beneath = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  const nb::object locals = checked(PyFrame_GetLocals(frame));
  for (nb::handle value : checked(PyMapping_Values(locals.ptr()))) {
    PyObject* const raw = value.ptr();
    const Py_ssize_t count = PyTuple_CheckExact(raw) ? PyTuple_GET_SIZE(raw) : 0;  // of *args
    if (beneath.is(count ? PyTuple_GET_ITEM(raw, count - 1) : raw)) return true;
  }
  return false;
}

}  // namespace

bool is_interruption(nb::handle error) {
  if (!is_a(error, PyExc_Exception)) return true;
  const nb::object first = nb::steal(PyException_GetTraceback(error.ptr()));
  for (auto* at = reinterpret_cast<PyTracebackObject*>(first.ptr()); at; at = at->tb_next) {
    if (is_a_handlers(at->tb_frame)) return true;
  }
  return false;
}

}  // namespace distops::python
