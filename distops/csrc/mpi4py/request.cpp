// The base of MPI.Request, with the two calls that loops make. MPI/requests.py has the rest.

#include "mpi4py/declared.h"

// It needs Python.h first.
#include <structmember.h>

namespace distops::python {
namespace {

constexpr char kRequests[] = "distops.MPI.requests";

// _core.pyi says what these hold. None is kept as null.
struct Handle {
  PyObject_HEAD PyObject *future, *plan, *loads;
};

Handle& handle_of(PyObject* self) { return *reinterpret_cast<Handle*>(self); }
bool is_set(PyObject* field) { return field && field != Py_None; }

nb::object make(Imported& type) {
  auto* const raw = reinterpret_cast<PyTypeObject*>(type.get().ptr());
  return checked(raw->tp_alloc(raw, 0));
}

void start(PyObject* self) {
  Handle& handle = handle_of(self);
  if (!is_set(handle.plan) || is_set(handle.future)) refuse("cannot_start", is_set(handle.plan));
  Py_XSETREF(handle.future, invoke(handle.plan).release().ptr());
}

// Returns false if there is more to it than to wait.
bool try_wait(PyObject* self) {
  Handle& handle = handle_of(self);
  if (!is_set(handle.future)) return true;
  const nb::object future = nb::borrow(handle.future);
  if (!PyBool_Check(future.ptr()) && !is_request(future)) return false;
  const auto let_go = [&](PyObject*) {
    if (PyBool_Check(future.ptr()) || Request::of(future).is_done()) Py_CLEAR(handle.future);
  };
  const std::unique_ptr<PyObject, decltype(let_go)> lets_go(self, let_go);
  if (!PyBool_Check(future.ptr())) Request::of(future).await_result();
  return true;
}

PyObject* call_start(PyObject* self, PyObject*) {
  return for_python([&] { return start(self), nb::none(); });
}

// Calls a method of MPI/requests.py with the same arguments.
nb::object leave_to_python(Name& name, PyObject* self, PyObject* const* given, Py_ssize_t count,
                           PyObject* keywords) {
  return checked(vectorcall(name.of(self), given, count, keywords));
}

PyObject* call_wait(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  static Name wait("_wait");
  return for_python([&]() -> nb::object {
    if (!count && !keywords && try_wait(self)) return nb::bool_(true);
    return leave_to_python(wait, self, given, count, keywords);
  });
}

PyTypeObject* base_type;

// Returns false, perhaps after some, unless `requests` is a list of them that all take `visit`.
template <class Visit>
bool for_each(PyObject* requests, Visit visit) {
  if (!PyList_CheckExact(requests)) return false;
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(requests); ++at) {
    const nb::object request = nb::borrow(PyList_GET_ITEM(requests, at));
    if (!PyObject_TypeCheck(request.ptr(), base_type) || !visit(request.ptr())) return false;
  }
  return true;
}

PyObject* wait_all(PyObject* type, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  static Name wait("_wait_all");
  return for_python([&]() -> nb::object {
    if (count == 1 && !keywords && for_each(given[0], try_wait)) return nb::bool_(true);
    return leave_to_python(wait, type, given, count, keywords);
  });
}

PyObject* start_all(PyObject*, PyObject* given) {
  return for_python([&] {
    const nb::object requests =
        PyList_CheckExact(given) ? nb::borrow(given) : checked(PySequence_List(given));
    if (!for_each(requests.ptr(), [](PyObject* it) { return start(it), true; })) {
      refuse("no_requests", requests);
    }
    return nb::none();
  });
}

void deallocate(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  const Handle handle = handle_of(self);
  type->tp_free(self);
  for (PyObject* each : {handle.future, handle.plan, handle.loads}) Py_XDECREF(each);
  Py_DECREF(type);
}

}  // namespace

nb::object make_request(nb::object future, nb::object loads) {
  static Imported type(kRequests, "Request");
  nb::object request = make(type);
  handle_of(request.ptr()).future = future.release().ptr();
  handle_of(request.ptr()).loads = loads.release().ptr();
  return request;
}

nb::object make_persistent(nb::object plan) {
  static Imported type(kRequests, "Prequest");
  nb::object request = make(type);
  handle_of(request.ptr()).plan = plan.release().ptr();
  return request;
}

void bind_mpi_request(nb::module_& module) {
  constexpr int kAnyArguments = METH_FASTCALL | METH_KEYWORDS;
  static PyMethodDef methods[] = {
      {"Wait", c_function(call_wait), kAnyArguments, "Wait($self, status=None)\n--\n\n"},
      {"Waitall", c_function(wait_all), kAnyArguments | METH_CLASS,
       "Waitall($type, requests, statuses=None)\n--\n\n"},
      {"_start", call_start, METH_NOARGS, nullptr},
      {"_start_all", start_all, METH_O | METH_STATIC, nullptr},
      {}};
  static PyMemberDef members[] = {{"_future", T_OBJECT, offsetof(Handle, future), 0, nullptr},
                                  {"_plan", T_OBJECT, offsetof(Handle, plan), 0, nullptr},
                                  {"_loads", T_OBJECT, offsetof(Handle, loads), 0, nullptr},
                                  {}};
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                {Py_tp_methods, methods},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {"distops._core.MpiRequest", sizeof(Handle), 0, Py_TPFLAGS_BASETYPE,
                             slots};
  const nb::object type = checked(PyType_FromSpec(&spec));
  base_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  module.attr("MpiRequest") = type;
}

}  // namespace distops::python
