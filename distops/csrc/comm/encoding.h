// The binary form of what ranks tell each other about their arguments.
#pragma once

#include "comm/python.h"

// It needs Python.h first.
#include <marshal.h>

namespace distops::python {

// Seven bits to a byte, so that a small array's description and data share a cache line.
inline void put_number(std::string& to, uint64_t number) {
  for (; number > 127; number >>= 7) to += static_cast<char>(number | 128);
  to += static_cast<char>(number);
}

inline uint64_t take_number(std::string_view& from) {
  uint64_t number = 0;
  for (int shift = 0;; shift += 7) {
    const uint64_t byte = static_cast<unsigned char>(from.at(0));
    from.remove_prefix(1);
    number |= (byte & 127) << shift;
    if (byte < 128) return number;
  }
}

inline nb::object marshalled(nb::handle data) {
  // Later versions mark shared and interned objects, so equal data could give different bytes.
  return checked(PyMarshal_WriteObjectToString(data.ptr(), 2));
}

inline nb::object unmarshalled(std::string_view text) {
  return checked(PyMarshal_ReadObjectFromString(text.data(), text.size()));
}

// For plain data, such as strings, numbers and tuples of them.
inline void put_data(std::string& to, nb::handle data) {
  const nb::object bytes = marshalled(data);
  put_number(to, text_of(bytes).size());
  to += text_of(bytes);
}

inline nb::object take_data(std::string_view& from) {
  const size_t length = take_number(from);
  nb::object data = unmarshalled(from.substr(0, length));
  from.remove_prefix(length);
  return data;
}

}  // namespace distops::python
