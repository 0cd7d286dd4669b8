# The part of the core that knows nothing of Python, as the static library distops_core.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

set(csrc ${CMAKE_CURRENT_LIST_DIR})
file(GLOB core_sources CONFIGURE_DEPENDS ${csrc}/*.cpp ${csrc}/shm/*.cpp ${csrc}/kernels/*.cpp
  ${csrc}/transport/*.cpp ${csrc}/net/*.cpp)
add_library(distops_core STATIC ${core_sources})
target_include_directories(distops_core PUBLIC ${csrc})
target_compile_options(distops_core PUBLIC -Wall -Wextra)
target_link_libraries(distops_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Everything in loops/ is compiled once for each instruction set, in a namespace of that name.
file(GLOB loop_sources CONFIGURE_DEPENDS ${csrc}/loops/*.cpp)
function(add_instruction_set name)
  add_library(loops_${name} OBJECT ${loop_sources})
  target_include_directories(loops_${name} PRIVATE ${csrc})
  target_compile_definitions(loops_${name} PRIVATE DISTOPS_ISA=${name})
  # Contraction into FMA would change bits. Untrapped math changes none, and lets selects vectorise.
  # GCC would turn the short copies between registers and arrays into calls of memcpy.
  target_compile_options(loops_${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-trapping-math
    $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns> ${ARGN})
  if(CMAKE_BUILD_TYPE STREQUAL "Sanitize")
    # These checks, repeated in every unrolled block, make the loops several times slower to compile.
    target_compile_options(loops_${name} PRIVATE --param=asan-instrumentation-with-call-threshold=0
      -fno-sanitize-address-use-after-scope -fno-sanitize=null,object-size,pointer-overflow)
  endif()
  target_sources(distops_core PRIVATE $<TARGET_OBJECTS:loops_${name}>)
endfunction()

add_instruction_set(baseline)  # SSE2 or NEON
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)  # as isa.h asks it, also of a cross-compiler
if(TARGETS_X86_64)
  add_instruction_set(avx2 -mavx2 -mf16c -mprfchw)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -mprfchw
    -mprefer-vector-width=512)
endif()
