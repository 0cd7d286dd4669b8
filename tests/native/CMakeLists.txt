# Checks of the core without Python: cmake -S tests/native -B DIR -DSANITIZE=thread
cmake_minimum_required(VERSION 3.18...4.1)
project(distops_checks LANGUAGES CXX)

add_compile_options(-O1 -g1 -fsanitize=${SANITIZE} -fno-sanitize-recover=all)
add_link_options(-fsanitize=${SANITIZE})
# The fences order only the sleeping flag against a post; data rides on acquire and release, which
# ThreadSanitizer does follow.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)

include(../../distops/csrc/core.cmake)
# The protocol calls none of the local kernels, which take three quarters of the time to compile.
set(unused ${core_sources} ${loop_sources})
list(FILTER unused EXCLUDE REGEX "/(isa|shm/[^/]+|loops/(copy|fold|loops|trade))\\.cpp$")
set_source_files_properties(${unused} PROPERTIES HEADER_FILE_ONLY ON)

add_executable(protocol protocol.cpp)
target_link_libraries(protocol PRIVATE distops_core)
# ThreadSanitizer knows memory by its address, so all ranks must get one mapping.
target_link_options(protocol PRIVATE -Wl,--wrap=mmap -Wl,--wrap=munmap)
