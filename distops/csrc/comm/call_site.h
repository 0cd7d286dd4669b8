// The line of the user's program that made a call.
#pragma once

#include "comm/python.h"

namespace distops::python {

struct CallSite {
  nb::object code;
  int instruction = 0;  // finding its line takes longer than a small call, and is seldom needed

  // Of the nearest frame of the user's, or of the `submit` whose call this thread is running.
  static CallSite here();
  std::string text() const;  // "file:line"

  static thread_local const CallSite* submitted;
};

// Empty if it has no plain name.
std::string_view module_of(PyFrameObject* frame);

}  // namespace distops::python
