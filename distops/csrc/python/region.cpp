#include "shm/region.h"

#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>
#include <system_error>

#include "python/caller.h"
#include "shm/direct.h"

namespace distops::python {
namespace {

using shm::Region;

// Returns this rank's part as an array of bytes, which keeps the region for as long as it lives.
nb::object map_region(int fd, uint64_t id, int part, int parts, size_t bytes) {
  std::shared_ptr<Region> region;
  try {
    PythonCaller caller;
    caller.before_long_work();
    region = std::make_shared<Region>(fd, id, part, parts, bytes);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  const npy_intp length = static_cast<npy_intp>(bytes);
  nb::object array = nb::steal(PyArray_SimpleNewFromData(1, &length, NPY_UBYTE, region->data()));
  if (!array.is_valid()) throw nb::python_error();
  nb::capsule owner = keeper_of(region);
  PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.release().ptr());
  return array;
}

// Pythons that were built for an old glibc, as conda's are, have no os.memfd_create.
long new_memfd(const char* name) {
  const long fd = syscall(SYS_memfd_create, name, MFD_CLOEXEC);
  if (fd >= 0) return fd;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

}  // namespace

void bind_region(nb::module_& module) {
  module.def("new_memfd", new_memfd);
  module.def("map_region", map_region);
  module.def("direct_calls", [] { return shm::direct::calls.load(); });
  module.attr("DIRECT_LEAST_BYTES") = shm::direct::kLeastBytes;
  module.attr("DIRECT_STRETCH_BYTES") = shm::direct::kStretchBytes;
}

}  // namespace distops::python
