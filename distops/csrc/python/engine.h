// A transport as an Engine on contiguous arrays: see transport/contract.py.
#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "python/caller.h"

namespace distops::python {

struct EngineCall {
  using Counts = std::optional<std::vector<size_t>>;  // without them an array is one piece

  nb::handle src;
  Counts sent;
  nb::handle dst;
  Counts received;
  std::optional<std::pair<int, int>> reduction;
  bool exclusive;
  int receiver;

  // The ranks have agreed on it already. Returns false if the transport is broken.
  bool run(Transport& transport, int collective) const;
};

// `with_transport(object, use)` calls `use` with the object's.
template <class Object, class WithTransport>
void bind_engine(nb::class_<Object>& type, WithTransport with_transport) {
  type.def("exchange",
           [=](Object& object, int collective, nb::handle src, EngineCall::Counts sent,
               nb::handle dst, EngineCall::Counts received,
               std::optional<std::pair<int, int>> reduction, bool exclusive, int receiver) {
             const EngineCall call{src, sent, dst, received, reduction, exclusive, receiver};
             return object.usable() &&
                    with_transport(object, [&](Transport& it) { return call.run(it, collective); });
           });
}

// Python has no error of this kind.
template <class Make>
auto or_os_error(Make make) {
  try {
    return make();
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    throw nb::python_error();
  }
}

// Of a HostNetwork, which owns it.
Transport& as_network(nb::handle network);

}  // namespace distops::python
