cmake_minimum_required(VERSION 3.18...4.1)
project(distops LANGUAGES CXX)

if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")  # for `make sanitize`
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow)
  add_compile_options(-O1 -g1 -fno-omit-frame-pointer -fno-sanitize-recover=all ${sanitizers})
  add_link_options(${sanitizers})
endif()

include(distops/csrc/core.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS distops/csrc/python/*.cpp)
nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
target_link_libraries(_core PRIVATE distops_core Python::NumPy)
install(TARGETS _core LIBRARY DESTINATION distops)
