#pragma once

#include <optional>

#include "python/bindings.h"

namespace distops::python {

// Reads an enum argument. `numbers` maps the members and their names to numbers, as
// enums.spellings() makes it.
class Spellings {
 public:
  explicit Spellings(nb::dict numbers) : numbers_(numbers) {
    for (auto [spelling, number] : numbers) {
      if (!PyUnicode_CheckExact(spelling.ptr())) type_ = spelling.type();
    }
  }

  template <class Enum>
  std::optional<Enum> read(nb::handle value) const {
    if (value.is(last_)) return static_cast<Enum>(last_number_);
    // By exact type, because the members of other enums compare equal to these.
    if (!PyUnicode_CheckExact(value.ptr()) && !value.type().is(type_)) return std::nullopt;
    PyObject* const number = PyDict_GetItem(numbers_.ptr(), value.ptr());
    if (!number) return std::nullopt;
    last_ = nb::borrow(value);
    last_number_ = PyLong_AsLong(number);
    return static_cast<Enum>(last_number_);
  }

 private:
  nb::dict numbers_;
  nb::handle type_;  // kept alive by its members
  // A loop passes the same object every time. The GIL guards these.
  mutable nb::object last_;
  mutable long last_number_ = 0;
};

}  // namespace distops::python
