#include "comm/request.h"

#include <thread>

#include "comm/communicator.h"
#include "comm/p2p.h"

namespace distops::python {
namespace {

constexpr char kFuture[] = "distops.comm.future";

struct Object {
  PyObject_HEAD Request request;
};

PyTypeObject* base_type;
// The futures that have failed and that nobody has read, each with its communicator.
PyObject* unread;

// Keeps the transfers of a request's communicator while they are used.
struct Open {
  explicit Open(const Request& request)
      : link(request.transfer->link), transfers(link->transfers()) {
    if (request.transfer->all != &transfers) link->raise_failure();  // this is a forked child
  }
  const Counted<Link> link;
  Transfers& transfers;
};

void wait(Request& request) {
  const nb::object owner = request.owner;
  Communicator& comm = request.comm();
  if (request.transfer) {
    Open(request).transfers.wait(request);
  } else {
    comm.queue.wait_for(request);
  }
}

void alert_helper(Request& request) {
  if (request.is_done()) return;
  request.transfer ? Open(request).transfers.alert(true) : request.comm().queue.alert(true);
}

// Takes the arguments of Future.result and Future.exception.
void await_outcome(Request& request, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  static Imported wait_at_most(kFuture, "wait_at_most");
  static Imported cancelled("concurrent.futures", "CancelledError");
  if (count || keywords) {
    const nb::object bound = checked(PyMethod_New(wait_at_most.get().ptr(), request.self().ptr()));
    checked(vectorcall(bound, given, count, keywords));
  }
  if (!request.is_done()) wait(request);
  if (request.is_cancelled) {
    PyErr_SetNone(cancelled.get().ptr());
    throw nb::python_error();
  }
  // concurrent.futures.wait looks at errors too, and tells nobody.
  if (request.error && module_of(PyEval_GetFrame()) != "concurrent.futures._base") {
    request.hand_over_error();
  }
}

PyObject* result(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  return for_python([&] {
    Request& request = Request::of(self);
    await_outcome(request, given, count, keywords);
    request.join_streams(true);
    if (!request.error) return request.result;
    PyErr_SetObject(request.error.type().ptr(), request.error.ptr());
    return nb::object();
  });
}

PyObject* exception(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  return for_python([&] {
    Request& request = Request::of(self);
    await_outcome(request, given, count, keywords);
    request.join_streams();
    return request.error ? request.error : nb::none();
  });
}

PyObject* done(PyObject* self, PyObject*) {
  return for_python([&] {
    Request& request = Request::of(self);
    if (request.transfer) Open(request).transfers.test();
    if (!request.is_done() && !request.transfer) {
      alert_helper(request);
      if (request.comm().queue.has_turn()) wait(request);  // a callback, which no helper can pass
      // A loop of these would keep the helper from the GIL.
      PythonCaller caller;
      caller.before_long_work();
      std::this_thread::yield();
    }
    const bool is_done = request.is_done();
    request.join_streams();
    return nb::bool_(is_done);
  });
}

PyObject* cancel(PyObject* self, PyObject*) {
  return for_python([&] {
    Request& request = Request::of(self);
    if (request.transfer) Open(request).transfers.cancel(request);
    return nb::bool_(request.is_cancelled);
  });
}

PyObject* add_done_callback(PyObject* self, PyObject* function) {
  return for_python([&]() -> nb::object {
    static Imported call_back(kFuture, "call_back");
    Request& request = Request::of(self);
    // Making it may run the collector, and so any code.
    const nb::object owner = request.owner;
    const nb::object held = owner ? Request::make(Communicator::of(owner), false) : nb::object();
    if (request.is_done() || !held) return call_back(nb::handle(function), nb::handle(self));
    Communicator& comm = request.comm();
    Request& callback = Request::of(held);
    callback.role = Request::Role::Callback;
    callback.function = nb::borrow(function);
    callback.arguments.push_back(nb::borrow(self));
    request.callbacks.push_back(held);
    if (!request.transfer) comm.queue.add(callback);
    alert_helper(request);
    return nb::none();
  });
}

PyObject* share(PyObject* self, PyObject*) {
  return for_python([&] {
    Request& request = Request::of(self);
    request.is_shared = true;
    // A callback that is about to wait for a later call would hold up that very call.
    if (request.phase == Request::Phase::Queued && !request.transfer &&
        request.comm().queue.has_turn()) {
      wait(request);
    }
    alert_helper(request);
    request.join_streams();
    return nb::none();
  });
}

PyObject* watch(PyObject* self, PyObject* change) {
  Request& request = Request::of(self);
  if (request.transfer) request.transfer->watch(PyLong_AsLong(change));
  Py_RETURN_NONE;
}

// Takes the number of this thread's wait, or minus that number once it has ended.
PyObject* show_waiter(PyObject* self, PyObject* given) {
  const long long number = PyLong_AsLongLong(given);
  const Waiter waiter{PyThread_get_thread_ident(), static_cast<uintptr_t>(std::abs(number))};
  number > 0 ? Request::of(self).waiters.push_back(waiter) : Request::of(self).stop_waiting(waiter);
  Py_RETURN_NONE;
}

template <nb::object Request::* kMember>
PyObject* get_object(PyObject* self, void*) {
  const nb::object& value = Request::of(self).*kMember;
  return Py_NewRef(value ? value.ptr() : Py_None);
}

PyObject* get_is_done(PyObject* self, void*) {
  return PyBool_FromLong(Request::of(self).is_done());
}

PyObject* get_bytes(PyObject* self, void*) { return PyLong_FromSize_t(Request::of(self).bytes); }

PyObject* get_is_collective(PyObject* self, void*) {
  return PyBool_FromLong(Request::of(self).is_collective);
}

PyObject* is_hopeless(PyObject* self, PyObject* is_alone) {
  return for_python([&] {
    const Request& request = Request::of(self);
    return nb::bool_(request.transfer &&
                     Open(request).transfers.is_hopeless(*request.transfer, is_alone == Py_True));
  });
}

PyObject* cancelled(PyObject* self, PyObject*) {
  return PyBool_FromLong(Request::of(self).is_cancelled);
}

// One that is unfinished is kept by its communicator, so only an outcome can be part of garbage.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(Request::of(self).result.ptr());
  Py_VISIT(Request::of(self).error.ptr());
  return 0;
}

int clear(PyObject* self) {
  Request::of(self).result = nb::none();
  Request::of(self).error = {};
  return 0;
}

void deallocate(PyObject* self) {
  PyTypeObject* const type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  Request::of(self).~Request();
  type->tp_free(self);
  Py_DECREF(type);
}

constexpr int kAnyArguments = METH_FASTCALL | METH_KEYWORDS;
PyMethodDef methods[] = {{"result", c_function(result), kAnyArguments, nullptr},
                         {"exception", c_function(exception), kAnyArguments, nullptr},
                         {"done", done, METH_NOARGS, nullptr},
                         {"cancel", cancel, METH_NOARGS, nullptr},
                         {"cancelled", cancelled, METH_NOARGS, nullptr},
                         {"_add_callback", add_done_callback, METH_O, nullptr},
                         {"_share", share, METH_NOARGS, nullptr},
                         {"_is_hopeless", is_hopeless, METH_O, nullptr},
                         {"_watch", watch, METH_O, nullptr},
                         {"_show_waiter", show_waiter, METH_O, nullptr},
                         {}};
PyGetSetDef properties[] = {
    {"src", get_object<&Request::source>, nullptr, nullptr, nullptr},
    {"tag", get_object<&Request::tag>, nullptr, nullptr, nullptr},
    {"_result", get_object<&Request::result>, nullptr, nullptr, nullptr},
    {"_error", get_object<&Request::error>, nullptr, nullptr, nullptr},
    {"_background", get_object<&Request::background>, nullptr, nullptr, nullptr},
    {"_nbytes", get_bytes, nullptr, nullptr, nullptr},
    {"_is_collective", get_is_collective, nullptr, nullptr, nullptr},
    {"_is_done", get_is_done, nullptr, nullptr, nullptr},
    {}};
PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                       {Py_tp_clear, reinterpret_cast<void*>(clear)},
                       {Py_tp_methods, methods},
                       {Py_tp_getset, properties},
                       {}};
PyType_Spec spec = {"distops._core.Request", sizeof(Object), 0,
                    Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                    slots};

}  // namespace

Request::~Request() = default;

nb::object Request::make(Communicator& comm, bool is_future) {
  static Imported future_type(kFuture, "Request");
  auto* const type = is_future && !comm.has_bare_futures
                         ? reinterpret_cast<PyTypeObject*>(future_type.get().ptr())
                         : base_type;
  nb::object object = checked(type->tp_alloc(type, 0));
  Request& request = *new (&of(object)) Request;
  request.owner = nb::borrow(comm.self());
  request.is_future = is_future;
  return object;
}

Request& Request::of(nb::handle object) { return reinterpret_cast<Object*>(object.ptr())->request; }

nb::handle Request::self() const { return reinterpret_cast<const PyObject*>(this) - 1; }

Communicator& Request::comm() const { return Communicator::of(owner); }

std::vector<nb::object> Request::finish(nb::object its_result, nb::object its_error) {
  static Name announce("_announce");
  result = std::move(its_result), error = std::move(its_error);
  if (error && is_future && !comm().is_ending) PyDict_SetItem(unread, self().ptr(), owner.ptr());
  // Letting go of these may run any code, so they go last, once the state is whole.
  const nb::object held[] = {std::move(owner), std::move(function), std::move(partner),
                             std::move(site.code), std::move(site.outer_code)};
  const std::unique_ptr<Transfer> held_transfer = std::move(transfer);
  std::vector<nb::object> waiting = std::move(callbacks);
  phase = Phase::Done;
  if (chained) GpuChain::finish(*this);
  if (is_shared) announce(self());
  arguments.clear();
  return waiting;
}

nb::object Request::await_result() {
  if (!is_done()) wait(*this);
  join_streams(true);
  if (!error) return result;
  hand_over_error();
  raise_again(error);
}

bool is_request(nb::handle object) { return PyObject_TypeCheck(object.ptr(), base_type); }

void Request::hand_over_error() {
  PyObject* const comm = PyDict_GetItem(unread, self().ptr());
  if (!comm) return;
  Communicator::of(comm).note_given(error);
  PyDict_DelItem(unread, self().ptr());
}

void Request::call_back() {
  static Imported call_back(kFuture, "call_back");
  phase = Phase::Running;
  const CallSite* const outer = std::exchange(CallSite::submitted, nullptr);
  nb::object raised;
  try {
    const GpuChain::Apart chain;
    call_back(function, arguments[0]);
  } catch (...) {
    raised = caught();
  }
  CallSite::submitted = outer;
  is_future = Helper::is_any_this_thread();
  finish({}, raised);
  if (raised && !is_future) raise_again(raised);
}

void Request::join_background(bool gives_result) {
  static Name join("join");
  join(nb::object(background), gives_result && result ? result : nb::none());
}

void bind_request(nb::module_& module) {
  static_assert(sizeof(Object) == sizeof(PyObject) + sizeof(Request));
  const nb::object type = checked(PyType_FromSpec(&spec));
  base_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
  module.attr("Request") = type;
  unread = checked(PyDict_New()).release().ptr();
  module.attr("unread_failures") = nb::handle(unread);
  module.def("call_site", [] { return CallSite::here().text(); });
}

}  // namespace distops::python
