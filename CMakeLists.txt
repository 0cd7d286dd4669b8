cmake_minimum_required(VERSION 3.18...4.1)
project(distops LANGUAGES NONE)

include(distops/csrc/compiler.cmake)

if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")  # for `make sanitize`
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
  add_compile_options(-O1 -g1 -fno-omit-frame-pointer -fno-sanitize-recover=all ${sanitizers})
  add_link_options(${sanitizers})
endif()

include(distops/csrc/core.cmake)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module NumPy)
if(NOT Python_Development.Module_FOUND)
  set(python python${Python_VERSION_MAJOR}.${Python_VERSION_MINOR})
  message(FATAL_ERROR
    " distops needs the C headers of ${python}, but Python.h was not found.\n"
    "   Debian, Ubuntu:  apt install ${python}-dev\n"
    "   Fedora, RHEL:    dnf install ${python}-devel")
endif()
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS distops/csrc/python/*.cpp distops/csrc/comm/*.cpp
  distops/csrc/mpi4py/*.cpp)
nanobind_add_module(_core NOMINSIZE LTO NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE distops_core Python::NumPy)
# GCC would stop inlining long before it came to the destructors that every call runs.
target_compile_options(_core PRIVATE -fno-plt $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=150>)
install(TARGETS _core LIBRARY DESTINATION distops)

# Most of a small file's time goes on the headers of nanobind and the standard library.
set(standard_headers <algorithm> <atomic> <chrono> <deque> <functional> <list> <map> <memory>
  <mutex> <optional> <span> <string> <thread> <vector>)
target_precompile_headers(distops_core PRIVATE ${standard_headers})
target_precompile_headers(_core PRIVATE
  <nanobind/nanobind.h> <nanobind/stl/string.h> <nanobind/stl/vector.h> ${standard_headers})
get_target_property(libraries _core LINK_LIBRARIES)
list(FILTER libraries INCLUDE REGEX "^nanobind")
set_target_properties(${libraries} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
