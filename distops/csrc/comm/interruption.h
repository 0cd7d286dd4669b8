#pragma once

#include "comm/python.h"

namespace distops::python {

// Whether an error is meant for the thread, and is no mistake in the call that it was making:
// Ctrl-C, an exit, or whatever a signal handler has raised. It runs no Python, and so no handler.
bool is_interruption(nb::handle error);

}  // namespace distops::python
