#include "comm/method.h"

#include <map>

#include "comm/collectives.h"

namespace distops::python {
namespace {

const std::map<std::string_view, decltype(Method::collective)> kCollectives = {
    {"allreduce", allreduce},
    {"reduce", reduce},
    {"reduce_scatter", reduce_scatter},
    {"scan", scan},
    {"barrier", barrier},
    {"allgather", allgather},
    {"gather", gather},
    {"scatter", scatter},
    {"broadcast", broadcast},
    {"alltoall", alltoall},
    {"reduce_exact", reduce_exact}};

using enum Method::Transfer;
const std::map<std::string_view, Method::Transfer> kTransfers = {{"send", Send},
                                                                 {"recv", Recv},
                                                                 {"sendrecv", Sendrecv},
                                                                 {"probe", Probe},
                                                                 {"send_object", SendObject},
                                                                 {"recv_object", RecvObject}};

// A C function gets no closure, so each method has a function of its own. None is ever freed.
constexpr size_t kMaxMethods = 32;
Method* methods[kMaxMethods];
PyMethodDef definitions[kMaxMethods];
size_t declared = 0;

template <size_t kNumber>
PyObject* entry(PyObject* self, PyObject* const* given, Py_ssize_t count, PyObject* keywords) {
  return call_method(self, *methods[kNumber], given, count, keywords);
}

constexpr auto kEntries = []<size_t... number>(std::index_sequence<number...>) {
  return std::array{entry<number>...};
}(std::make_index_sequence<kMaxMethods>());

void read_parameters(Method& method) {
  const nb::handle function = method.declaration;
  const nb::object code = function.attr("__code__"), names = code.attr("co_varnames");
  method.positional = nb::cast<size_t>(code.attr("co_argcount")) - 1;
  const size_t arity = method.positional + nb::cast<size_t>(code.attr("co_kwonlyargcount"));
  if (arity > Method::kMaxParameters) throw std::logic_error("a method has too many parameters");
  const nb::object trailing = function.attr("__defaults__"),
                   named = function.attr("__kwdefaults__");
  method.required = method.positional - (trailing.is_none() ? 0 : nb::len(trailing));
  for (size_t at = 0; at < arity; ++at) {
    const nb::object name = method.parameters.emplace_back(names[at + 1]);
    if (at >= method.positional) {
      method.defaults[at] = nb::object(named[name]).ptr();
    } else if (at >= method.required) {
      method.defaults[at] = nb::object(trailing[at - method.required]).ptr();
    }
  }
}

}  // namespace

Method::Method(nb::object given) : name(std::move(given)) {
  const std::string_view text = nb::borrow<nb::str>(name).c_str();
  text.copy(call_name.data(), call_name.size() - 1);
  signature.add(text);
}

Method::Method(nb::object given, nb::object function) : Method(std::move(given)) {
  declaration = std::move(function);
  read_parameters(*this);
}

bool Method::arrange(PyObject* const* given, size_t count, PyObject* keywords,
                     PyObject** arguments) const {
  if (count > positional) return false;
  const size_t arity = parameters.size();
  for (size_t at = 0; at < kMaxParameters; ++at)
    arguments[at] = at < count ? given[at] : defaults[at];
  for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); ++k) {
    PyObject* const keyword = PyTuple_GET_ITEM(keywords, k);
    size_t at = count;
    while (at < arity && !parameters[at].is(keyword)) ++at;
    if (at == arity) {  // a keyword that was computed is not interned
      for (at = count; at < arity && PyUnicode_Compare(parameters[at].ptr(), keyword) != 0;) ++at;
    }
    if (at == arity) return false;
    arguments[at] = given[count + k];
  }
  return count >= required || std::count(arguments, arguments + required, nullptr) == 0;
}

void Method::reject(nb::handle self, PyObject* const* given, size_t count,
                    PyObject* keywords) const {
  const nb::object bound = checked(PyMethod_New(declaration.ptr(), self.ptr()));
  checked(vectorcall(bound, given, count, keywords));
  throw std::logic_error("Python took arguments that the core could not arrange");
}

const Method* Method::behind(nb::handle bound) {
  if (!PyCFunction_Check(bound.ptr())) return nullptr;
  const PyMethodDef* const definition = reinterpret_cast<PyCFunctionObject*>(bound.ptr())->m_ml;
  const bool is_ours = std::greater_equal()(definition, definitions) &&
                       std::less()(definition, definitions + declared);
  return is_ours ? methods[definition - definitions] : nullptr;
}

nb::object declare_method(nb::handle type, nb::object declaration, const std::string& doc) {
  if (declared == kMaxMethods) throw std::logic_error("the Communicator has too many methods");
  Method& method = *(methods[declared] = new Method(declaration.attr("__name__"), declaration));
  const char* const name = method.call_name.data();
  if (kCollectives.contains(name)) method.collective = kCollectives.at(name);
  if (kTransfers.contains(name)) method.transfer = kTransfers.at(name);
  PyMethodDef& definition = definitions[declared];
  definition = {name, c_function(kEntries[declared++]), METH_FASTCALL | METH_KEYWORDS,
                strdup(doc.c_str())};
  return checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition));
}

const Method& method_named(nb::handle name) {
  for (size_t at = 0; at < declared; ++at) {
    if (methods[at]->collective && methods[at]->name.equal(name)) return *methods[at];
  }
  throw nb::attribute_error(nb::str(name).c_str());
}

}  // namespace distops::python
