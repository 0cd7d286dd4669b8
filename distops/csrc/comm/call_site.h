// The line of the user's program that made a call.
#pragma once

#include "comm/python.h"

namespace distops::python {

struct CallSite {
  nb::object code;
  int instruction = 0;  // finding its line takes longer than a small call, and is seldom needed
  // Where that line is an installed package's, which may make all its calls there: the nearest
  // frame that is not.
  nb::object outer_code{};
  int outer_instruction = 0;

  // Of the nearest frame of the user's, or of the `submit` whose call this thread is running.
  static CallSite here();
  std::string text() const;  // "file:line", or "file:line (from file:line)"

  static thread_local const CallSite* submitted;
};

// Empty if it has no plain name.
std::string_view module_of(PyFrameObject* frame);

}  // namespace distops::python
