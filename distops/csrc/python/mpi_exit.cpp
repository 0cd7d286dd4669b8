// What ending an MPI job needs where Python cannot run: under a call that holds the GIL, or after
// the interpreter has gone.
#include <nanobind/stl/string.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <string>
#include <thread>

#include "python/bindings.h"

namespace distops::python {
namespace {

std::atomic<unsigned> deadlines{0};  // each one cancels the last
int exit_code = 0;

// MPICH and Intel MPI remove these late, so they would outlast a job that is cut short.
void unlink_mpi_files() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    for (const char* prefix : {" /dev/shm/mpich_", " /dev/shm/Intel_MPI_"}) {
      if (auto at = line.find(prefix); at != std::string::npos) unlink(line.c_str() + at + 1);
    }
  }
}

void set_deadline(double seconds, int code, std::string message) {
  using Clock = std::chrono::steady_clock;
  const auto due = Clock::now() + std::chrono::duration<double>(std::min(seconds, 1e8));
  sigset_t all, usual;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &usual);
  std::thread([=, own = ++deadlines] {
    while (deadlines == own) {
      if (Clock::now() >= due) {
        std::fputs(message.c_str(), stderr);
        unlink_mpi_files();
        _exit(code);
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }).detach();
  pthread_sigmask(SIG_SETMASK, &usual, nullptr);
}

void exit_after_python(int code) {
  exit_code = code;
  // These run latest first, so this one comes before mpi4py's, which calls MPI_Finalize.
  Py_AtExit([] {
    std::fflush(nullptr);
    _exit(exit_code);
  });
}

}  // namespace

void bind_mpi_exit(nb::module_& module) {
  module.def("unlink_mpi_files", unlink_mpi_files);
  module.def("set_deadline", set_deadline);
  module.def("clear_deadline", [] { ++deadlines; });
  module.def("exit_after_python", exit_after_python);
}

}  // namespace distops::python
