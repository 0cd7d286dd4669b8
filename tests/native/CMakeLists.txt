# Checks of the core without Python: cmake -S tests/native -B DIR -DSANITIZE=thread
cmake_minimum_required(VERSION 3.18...4.1)
project(distops_checks LANGUAGES CXX)

add_compile_options(-O1 -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
add_link_options(-fsanitize=${SANITIZE})
# The fences order only the sleeping flag against a post; data rides on acquire and release, which
# ThreadSanitizer does follow.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)

# The loops of the other instruction sets synchronise nothing, and take a third of the time to build.
set(TARGETS_X86_64 OFF)
include(../../distops/csrc/core.cmake)
# The protocol calls none of the local kernels, which take three quarters of the time to compile.
set(unused ${core_sources} ${loop_sources})
list(FILTER unused EXCLUDE REGEX
  "/(isa|(shm|transport)/[^/]+|loops/(copy|fold|loops|partial_sum|swap))\\.cpp$")
set_source_files_properties(${unused} PROPERTIES HEADER_FILE_ONLY ON)

add_executable(protocol
  collectives.cpp failures.cpp groups.cpp main.cpp messages.cpp pieces.cpp ranks.cpp)
target_link_libraries(protocol PRIVATE distops_core)
target_link_options(protocol PRIVATE -Wl,--wrap=mmap,--wrap=munmap,--wrap=process_vm_readv)

# Most of what is left of the time goes on the standard headers, so they are read less often.
target_precompile_headers(distops_core PRIVATE
  <algorithm> <atomic> <chrono> <map> <memory> <mutex> <random> <string> <thread> <vector>)
set_target_properties(protocol PROPERTIES UNITY_BUILD ON)
