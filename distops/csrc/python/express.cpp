// The express route: whole collectives straight from the user's arguments, because a microsecond
// of Python would cost more than a small one. It knows only the common case. In any other, and on
// any disagreement or failure, it returns NotImplemented with nothing written, and the general
// route makes the call again or writes the error.

#include "python/express.h"

#include <map>

#include "python/express_moves.h"
#include "python/express_reductions.h"

namespace distops::python {
namespace {

using express::Gate;
using shm::Channel;

struct Express : express::Reductions, express::Moves {
  Express(Channel& channel, Gate& gate, nb::dict ops)
      : Reductions(channel, gate, ops), Moves(channel, gate) {}
};

std::map<std::string_view, Shortcut> shortcuts;

// Any argument may be None.
template <auto method>
void bind(nb::class_<Express>& type, const char* name) {
  [&]<class Part, class... Arguments>(nb::object (Part::*)(Arguments...)) {
    [&]<size_t... place>(std::index_sequence<place...>) {
      type.def(name, method, (static_cast<void>(place), nb::arg().none())...);
      shortcuts[name] = {reinterpret_cast<PyTypeObject*>(type.ptr()), sizeof...(place),
                         [](PyObject* self, [[maybe_unused]] PyObject* const* arguments) {
                           Part& part = *nb::inst_ptr<Express>(self);
                           return (part.*method)(arguments[place]...);
                         }};
    }(std::index_sequence_for<Arguments...>());
  }(method);
}

}  // namespace

Shortcut shortcut_named(std::string_view name) { return shortcuts.at(name); }

void bind_express(nb::module_& module) {
  nb::class_<Gate>(module, "Gate")
      .def(nb::init<>())
      .def_rw("reserved_for", &Gate::reserved_for)
      .def("enter", &Gate::enter)
      .def("leave", &Gate::leave);

  nb::class_<Express> type(module, "Express");
  type.def(nb::init<Channel&, Gate&, nb::dict>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  bind<&Express::barrier>(type, "barrier");
  bind<&Express::allreduce>(type, "allreduce");
  bind<&Express::scan>(type, "scan");
  bind<&Express::reduce>(type, "reduce");
  bind<&Express::reduce_scatter>(type, "reduce_scatter");
  bind<&Express::allgather>(type, "allgather");
  bind<&Express::gather>(type, "gather");
  bind<&Express::broadcast>(type, "broadcast");
  bind<&Express::scatter>(type, "scatter");
  bind<&Express::alltoall>(type, "alltoall");
}

}  // namespace distops::python
