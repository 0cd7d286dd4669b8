// A method of MPI.Comm whose calls the core takes. MPI/declarations.py declares them.
#pragma once

#include "comm/communicator.h"
#include "mpi4py/spec.h"

namespace distops::python {

struct Declared : Method {
  // In the order of the enums in MPI/declarations.py.
  enum class Verb {
    Barrier,
    Bcast,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Reduce,
    Allreduce,
    ReduceScatterBlock,
    ReduceScatter,
    Scan,
    Exscan,
    Send,
    Bsend,
    Ssend,
    Recv,
    Sendrecv,
    SendrecvReplace,
    Probe,
    Mprobe
  };
  enum class Timing { Blocking, Immediate, Persistent };

  Verb verb;
  Timing timing;
  Spec::Form form;
  bool pickles;
};

// Each takes the MPI.Comm's own communicator, and the arguments in the order of the parameters.
// A collective's are null if Python would `reject` them, which the peers must hear of too.
nb::object call_collective(const Declared& method, Communicator& comm, PyObject* const* arguments,
                           FunctionRef<void()> reject);
nb::object call_transfer(const Declared& method, nb::handle self, Communicator& comm,
                         PyObject* const* arguments);

// In request.cpp.
nb::object make_request(nb::object future, nb::object loads = {});
nb::object make_persistent(nb::object plan);
void bind_mpi_request(nb::module_& module);

// For a program that polls, which may share its core or its GIL with what it waits for.
void yield_core();

// Keeps a communicator open for a persistent request, which may outlast its handle's Free.
inline std::shared_ptr<Communicator> kept_open(Communicator& comm) {
  ++comm.restartable;
  return {&comm, [self = nb::borrow(comm.self())](Communicator* it) { --it->restartable; }};
}

// A builtin of no arguments.
template <class Body>
nb::object closure(Body body) {
  static PyMethodDef definition = {
      "planned",
      [](PyObject* self, PyObject*) {
        return for_python(
            [&] { return (*static_cast<Body*>(PyCapsule_GetPointer(self, nullptr)))(); });
      },
      METH_NOARGS, nullptr};
  const nb::object capsule =
      checked(PyCapsule_New(new Body(std::move(body)), nullptr, [](PyObject* it) {
        delete static_cast<Body*>(PyCapsule_GetPointer(it, nullptr));
      }));
  return checked(PyCFunction_New(&definition, capsule.ptr()));
}

// Runs `body`, and names the call and the rank in what it raises.
template <class Body>
auto attributed(const Method& method, Communicator& comm, Body body) {
  try {
    return body();
  } catch (...) {
    const nb::object error = caught();
    comm.attribute(error, method.name);
    raise_again(error);
  }
}

}  // namespace distops::python
