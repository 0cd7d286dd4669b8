#include "comm/call_site.h"

#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>
#endif

namespace distops::python {
namespace {

// PyTorch stands between its users and the backend, with the decorators that it wraps calls in.
constexpr std::string_view kLibraries[] = {
    "distops", "torch", "contextlib", "typing_extensions", "warnings", "concurrent", "mpi4py"};

bool is_a_librarys(PyFrameObject* frame) {
  const std::string_view name = module_of(frame);
  return std::ranges::count(kLibraries, name.substr(0, name.find('.')));
}

bool is_installed(nb::handle code) {
  PyObject* const file = reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename;
  if (PyUnicode_KIND(file) != PyUnicode_1BYTE_KIND) return false;
  const std::string_view path(static_cast<const char*>(PyUnicode_DATA(file)),
                              PyUnicode_GET_LENGTH(file));
  return path.find("/lib/python3") != path.npos || path.find("-packages/") != path.npos ||
         path.starts_with("<frozen ");
}

std::string line_of(nb::handle code, int instruction) {
  auto* const raw = reinterpret_cast<PyCodeObject*>(code.ptr());
  const nb::object file = checked(PyUnicode_AsEncodedString(raw->co_filename, "utf-8", "replace"));
  return std::string(text_of(file)) + ":" + std::to_string(PyCode_Addr2Line(raw, instruction));
}

// Of the innermost frame. PyEval_GetFrame would make an object of it, which takes a tenth of a
// small send. tests/failures/test_deadlocks.py fails if a Python keeps its frames otherwise.
CallSite innermost() {
#if PY_VERSION_HEX < 0x030D0000
  _PyInterpreterFrame* const frame = PyThreadState_Get()->cframe->current_frame;
#else
  _PyInterpreterFrame* const frame = PyThreadState_Get()->current_frame;
#endif
  if (!frame) return {};
#if PY_VERSION_HEX < 0x030C0000
  return {nb::borrow(reinterpret_cast<PyObject*>(frame->f_code)),
          _PyInterpreterFrame_LASTI(frame) * int{sizeof(_Py_CODEUNIT)}};
#else
  return {nb::steal(PyUnstable_InterpreterFrame_GetCode(frame)),
          PyUnstable_InterpreterFrame_GetLasti(frame)};
#endif
}

}  // namespace

std::string_view module_of(PyFrameObject* frame) {
  static Name module_name("__name__");
  if (!frame) return {};
  const nb::object globals = nb::steal(PyFrame_GetGlobals(frame));
  PyObject* const name = PyDict_GetItemWithError(globals.ptr(), module_name.get().ptr());
  if (!name || !PyUnicode_Check(name) || !PyUnicode_IS_ASCII(name)) return {};
  return static_cast<const char*>(PyUnicode_DATA(name));
}

thread_local const CallSite* CallSite::submitted = nullptr;

CallSite CallSite::here() {
  static PyObject* users_code = Py_NewRef(Py_Ellipsis);
  if (submitted) return *submitted;
  // A loop's calls skip the search.
  if (CallSite site = innermost(); site.code.is(users_code)) return site;
  nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  if (!frame) return {};
  const auto raw = [&] { return reinterpret_cast<PyFrameObject*>(frame.ptr()); };
  const auto code = [&] { return nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw()))); };
  const auto go_back = [&] {
    PyFrameObject* const back = PyFrame_GetBack(raw());
    if (back) frame = nb::steal(reinterpret_cast<PyObject*>(back));
    return back != nullptr;
  };
  while (is_a_librarys(raw())) {
    if (!go_back()) return {code(), PyFrame_GetLasti(raw())};
  }
  CallSite site{code(), PyFrame_GetLasti(raw())};
  if (!is_installed(site.code)) {
    Py_XSETREF(users_code, code().release().ptr());
    return site;
  }
  while (!site.outer_code && go_back()) {
    if (is_installed(code()) || is_a_librarys(raw())) continue;
    site.outer_code = code(), site.outer_instruction = PyFrame_GetLasti(raw());
  }
  return site;
}

std::string CallSite::text() const {
  if (!code) return "an unknown line";
  const std::string line = line_of(code, instruction);
  return outer_code ? line + " (from " + line_of(outer_code, outer_instruction) + ")" : line;
}

}  // namespace distops::python
