// A method of the Communicator. Python declares its parameters, and the core takes its calls,
// because a Python frame is a fifth of a small collective.
#pragma once

#include "comm/python.h"
#include "transport/transport.h"

namespace distops::python {

class Call;

struct Method {
  static constexpr size_t kMaxParameters = 7;
  enum class Transfer { No, Send, Recv, Sendrecv, SendObject, RecvObject, Probe };

  explicit Method(nb::object name);
  Method(nb::object name, nb::object declaration);

  nb::object name;
  CallName call_name{};
  Signature signature;

  // The body runs only if neither of the next two is set.
  nb::object declaration;
  nb::object (*collective)(Call&, PyObject* const* arguments) = nullptr;
  Transfer transfer = Transfer::No;

  // These leave out `self`. The declaration keeps the defaults, and the required ones have none.
  std::vector<nb::object> parameters;
  PyObject* defaults[kMaxParameters]{};
  size_t positional = 0, required = 0;

  // Puts a vectorcall's arguments in the order of the parameters. False if Python would not.
  bool arrange(PyObject* const* given, size_t count, PyObject* keywords,
               PyObject** arguments) const;
  // Raises Python's own error for such a call.
  [[noreturn]] void reject(nb::handle self, PyObject* const* given, size_t count,
                           PyObject* keywords) const;

  // The method that `bound` is, or null.
  static const Method* behind(nb::handle bound);
};

// Returns the descriptor of `type` that stands for the Python function `declaration`.
nb::object declare_method(nb::handle type, nb::object declaration, const std::string& doc);

// The collective of that name, for a composite to call.
const Method& method_named(nb::handle name);

}  // namespace distops::python
