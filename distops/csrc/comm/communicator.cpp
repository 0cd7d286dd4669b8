#include "comm/communicator.h"

#include "comm/adapter.h"
#include "comm/collectives.h"
#include "comm/p2p.h"
#include "comm/tree.h"

namespace distops::python {
namespace {

bool is_large(nb::handle x) {
  static Name nbytes("nbytes");
  if (PyArray_CheckExact(x.ptr())) {
    return PyArray_NBYTES(reinterpret_cast<PyArrayObject*>(x.ptr())) >= npy_intp{kUrgentBytes};
  }
  const nb::object bytes = nb::getattr(x, nbytes.get(), nb::none());
  return PyLong_CheckExact(bytes.ptr()) && !int_below(bytes, kUrgentBytes);
}

// A rank that is not the root learns only during the call where the data of these two lies.
bool is_surely_on_host(const Method* method, PyObject* const* given, size_t count) {
  return method && method->collective && method->collective != broadcast &&
         method->collective != scatter && count && PyArray_CheckExact(given[0]);
}

void read_transfer(Transfer& transfer, Communicator& comm, PyObject* const* given, size_t count,
                   PyObject* keywords) {
  const Method& method = *transfer.method;
  PyObject* arguments[Method::kMaxParameters];
  if (!method.arrange(given, count, keywords, arguments)) {
    method.reject(comm.self(), given, count, keywords);
  }
  if (PyList_GET_SIZE(comm.observers.ptr())) transfer.end = comm.observe(method, arguments[0]);
  transfer.read(comm, arguments);
}

PyObject* submit(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  return for_python([&] {
    Communicator& comm = Communicator::of(self);
    try {
      return comm.submit(given, count, keywords);
    } catch (...) {
      const nb::object error = caught();
      comm.attribute(error, nb::str("submit"));
      raise_again(error);
    }
  });
}

}  // namespace

Link::Link(Communicator& comm, nb::object given)
    : python(std::move(given)),
      transport(native_transport(python)),
      comm_(comm),
      only_thread_(nb::cast<unsigned long>(python.attr("only_thread"))) {}

Link::~Link() = default;

Transfers& Link::transfers() {
  if (!transfers_) transfers_ = std::make_unique<Transfers>(comm_, *this);
  return *transfers_;
}

void Link::raise_failure() const {
  static Name poll("poll");
  poll(python, nb::tuple());
  complain("closed_during_call");
}

void Link::abort() const {
  static Imported abort("distops.transport.contract", "abort");
  abort(python);
}

Communicator::Communicator(nb::handle self, nb::object transport)
    : rank(nb::cast<int>(transport.attr("rank"))),
      size(nb::cast<int>(transport.attr("size"))),
      link(new Link(*this, std::move(transport))),
      self_(self) {}

nb::object Communicator::run(const Method& method, PyObject* const* arguments, nb::handle first,
                             bool is_composite, FunctionRef<nb::object(Call&)> body) {
  nb::object error, end;
  try {
    PyObject* const alone = first.ptr();
    GpuChain::await_last(
        *this, arguments ? std::span(arguments, method.parameters.size()) : std::span(&alone, 1));
    const Queue::Turn turn(queue);
    queue.join_streams();
    if (PyList_GET_SIZE(observers.ptr())) {
      open();
      try {
        end = observe(method, first);
      } catch (...) {
        error = caught();
      }
    }
    try {
      Call call(*this, method, arguments, is_composite);
      nb::object result = call.run([&] {
        if (error) raise_again(error);  // an observer's, which the peers must hear of too
        return body(call);
      });
      if (end) invoke(std::exchange(end, {}), nb::none());
      return result;
    } catch (...) {
      error = caught();
    }
    if (end) invoke(end, error);
  } catch (...) {
    error = caught();
  }
  attribute(error, method.name);
  if (!queue.is_running_submitted_call()) note_given(error);
  raise_again(error);
}

nb::object Communicator::submit(PyObject* const* given, size_t count, PyObject* keywords) {
  static Imported communicator_of("distops.comm.future", "communicator_of");
  if (count == 0) complain("not_a_bound_method", nb::none());
  const nb::handle function = *given++;
  --count;
  const Method* const method = Method::behind(function);
  const bool is_own = method && PyCFunction_GET_SELF(function.ptr()) == self_.ptr();
  // An engine that was built on another communicator takes its turn there too.
  const nb::object other = is_own ? nb::none() : communicator_of(function, self_);
  const Counted<Link> held = open();
  held->check_thread(true);
  if (is_own && method->transfer != Method::Transfer::No) {
    return held->transfers().submit(
        *method, [&](Transfer& it) { read_transfer(it, *this, given, count, keywords); });
  }
  nb::object future = Request::make(*this, true);
  Request& request = Request::of(future);
  request.function = nb::borrow(function);
  request.is_collective = method;
  request.keywords = nb::borrow(keywords);
  const size_t all = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  for (size_t at = 0; at < all; ++at) request.arguments.push_back(nb::borrow(given[at]));
  request.site = CallSite::here();
  bool is_on_gpu = false;
  if (!is_surely_on_host(method, given, count) && may_use_gpus()) {
    static Name on_gpu("is_on_gpu");
    request.background =
        background_of(*this, function, {given, all}, !method || !method->collective);
    is_on_gpu = on_gpu.of(request.background).is(Py_True);
  }
  const bool is_urgent = !is_own || is_on_gpu || (all && is_large(given[0]));
  if (!other.is_none()) {
    request.partner = Request::make(of(other), false);
    Request& placeholder = Request::of(request.partner);
    placeholder.role = Request::Role::Placeholder;
    placeholder.partner = future;
    of(other).queue.add(placeholder);
  }
  queue.add(request);
  if (is_on_gpu) GpuChain::append(request);
  if (!other.is_none()) of(other).queue.alert(false);
  queue.alert(is_urgent);
  return future;
}

nb::object Communicator::submit_collective(nb::handle function, void* plan, size_t bytes) {
  open()->check_thread(true);
  nb::object future = Request::make(*this, true);
  Request& request = Request::of(future);
  request.function = nb::borrow(function), request.is_collective = true, request.plan = plan;
  request.site = CallSite::here();
  queue.add(request);
  queue.alert(bytes >= kUrgentBytes);
  return future;
}

nb::object Communicator::observe(const Method& method, nb::handle x) {
  static Imported begin("distops.comm.observers", "begin");
  return begin(observers, method.name, x);
}

void Communicator::attribute(nb::handle error, nb::handle name) {
  static Name attribute("_attribute");
  if (is_a(error, PyExc_Exception)) attribute(self_, error, name);
}

void Communicator::note_given(nb::handle error) {
  static Imported broken("distops.errors", "BROKEN");
  has_given_failure |= is_a(error, broken.get());
}

void Communicator::abort() {
  static Name abort("_abort");
  abort(self_);
}

PyObject* call_method(PyObject* self, const Method& method, PyObject* const* given, size_t count,
                      PyObject* keywords) {
  return for_python([&] {
    Communicator& comm = Communicator::of(self);
    if (method.transfer != Method::Transfer::No) {
      const nb::object held = Transfers::run(
          comm, method, [&](Transfer& it) { read_transfer(it, comm, given, count, keywords); });
      return Request::of(held).result;
    }
    PyObject* arguments[Method::kMaxParameters];
    const bool is_arranged = method.arrange(given, count, keywords, arguments);
    PyObject* const first = is_arranged && !method.parameters.empty() ? arguments[0] : Py_None;
    return comm.run(
        method, is_arranged ? arguments : nullptr, first, !method.collective, [&](Call& call) {
          if (!is_arranged) method.reject(self, given, count, keywords);
          if (method.collective) return method.collective(call, arguments);
          const nb::object bound = checked(PyMethod_New(method.declaration.ptr(), self));
          return checked(vectorcall(bound, given, count, keywords));
        });
  });
}

void bind_communicator(nb::module_& module) {
  bind_buffer(module);
  bind_tree(module);
  bind_request(module);
  bind_inner_calls(module);
  bind_waits(module);

  nb::class_<Communicator> type(module, "Communicator");
  module.def("declare_method", [type](nb::object declaration, const std::string& doc) {
    return declare_method(type, std::move(declaration), doc);
  });
  static PyMethodDef submit_definition = {
      "submit", c_function(submit), METH_FASTCALL | METH_KEYWORDS,
      "submit(method, /, *args, **kwargs)\n--\n\n"
      "Run a bound method, such as `comm.allreduce`, in the background, and return a Future.\n\n"
      "Leave its arrays alone until the future is done. Collectives run in the order they were\n"
      "made, blocking ones included. Sends and receives progress independently."};
  type.attr("submit") =
      checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &submit_definition));

  type.def("__init__",
           [](nb::pointer_and_handle<Communicator> self, nb::object transport) {
             new (self.p) Communicator(self.h, std::move(transport));
           })
      .def_ro("rank", &Communicator::rank)
      .def_ro("size", &Communicator::size)
      .def_rw("_timeout", &Communicator::timeout)
      .def_ro("_observers", &Communicator::observers)
      .def_rw("_is_ending", &Communicator::is_ending)
      .def_rw("_has_bare_futures", &Communicator::has_bare_futures)
      .def_rw("_has_given_failure", &Communicator::has_given_failure)
      .def_prop_ro("_transport",
                   [](Communicator& comm) { return comm.link ? comm.link->python : nb::none(); })
      .def_prop_ro("_inner", &Communicator::inner_calls)
      .def("_run",
           [](Communicator& comm, nb::str name, nb::handle function, nb::args arguments) {
             const Method method(name);
             PyObject* const* const raw = &PyTuple_GET_ITEM(arguments.ptr(), 0);
             return comm.run(method, nullptr, arguments.size() ? raw[0] : Py_None, true,
                             [&](Call&) {
                               const nb::object bound =
                                   checked(PyMethod_New(function.ptr(), comm.inner_calls().ptr()));
                               return checked(vectorcall(bound, raw, arguments.size()));
                             });
           })
      .def("_note_given", &Communicator::note_given)
      .def("_hold_turn", [](Communicator& comm, nb::handle body) { return comm.queue.hold(body); })
      .def("_has_turn", [](Communicator& comm) { return comm.queue.has_turn(); })
      .def("_has_collectives",
           [](Communicator& comm) { return !comm.queue.has_turn() && comm.queue.is_busy(); })
      .def("_finish_earlier", [](Communicator& comm) { comm.queue.finish_earlier(); })
      .def("_finish_submitted",
           [](Communicator& comm) {
             // A callback of a transfer may submit a collective, and the other way round.
             bool had_work = false;
             for (bool again = true; again; had_work |= again) {
               had_work |= comm.queue.finish_all();
               const Counted<Link> link = comm.link;
               again = link && link->has_transfers() && link->transfers().finish_submitted();
             }
             return had_work;
           })
      .def("_has_unfinished",
           [](Communicator& comm) {
             return comm.queue.has_calls() || (comm.link && comm.link->has_transfers() &&
                                               comm.link->transfers().owes_peers());
           })
      .def("_is_idle",
           [](Communicator& comm) {
             return !comm.restartable && !comm.queue.is_busy() &&
                    !(comm.link && comm.link->has_transfers() &&
                      comm.link->transfers().has_pending());
           })
      .def("_mark",
           [](Communicator& comm) -> nb::object {
             if (!comm.link || comm.restartable || comm.link->has_transfers() ||
                 comm.queue.is_busy() || comm.call || comm.has_given_failure)
               return nb::none();
             const nb::str key(comm.link->python.attr("key"));
             return nb::int_(Signature().add(key.c_str()).add(comm.calls).add(comm.plans).value() >>
                             4);
           })
      .def("_disconnect",
           [](Communicator& comm, double seconds) {
             comm.queue.finish_all(seconds);
             nb::list threads = comm.queue.retire();
             const Counted<Link> link = std::move(comm.link);
             if (comm.call && link) comm.call->closed_link = link;
             if (link && link->has_transfers()) threads.extend(link->transfers().close());
             return threads;
           })
      .def("_forget_submitted",
           [](Communicator& comm) {
             comm.queue.forget();
             if (comm.link) comm.link->forget_transfers();
           })
      .def("_send_control",
           [](Communicator& comm, nb::handle x, int dst, int64_t tag) {
             return Counted(comm.open())->transfers().control(true, x, dst, tag);
           })
      .def(
          "_recv_control",
          [](Communicator& comm, nb::handle out, int src, int64_t tag) {
            return Counted(comm.open())->transfers().control(false, out, src, tag);
          },
          nb::arg().none(), nb::arg(), nb::arg());
}

}  // namespace distops::python
