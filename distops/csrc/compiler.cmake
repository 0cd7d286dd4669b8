# Chooses the C++ compiler, or says what to install.

set(oldest_GNU 11)
set(oldest_Clang 14)

function(refuse_compiler problem)
  # CMake would otherwise remember this compiler, and ignore the one that is installed next.
  unset(CMAKE_CXX_COMPILER CACHE)
  file(REMOVE_RECURSE ${CMAKE_BINARY_DIR}/CMakeFiles/${CMAKE_VERSION})
  message(FATAL_ERROR
    " distops needs GCC ${oldest_GNU} or Clang ${oldest_Clang}, or later, but ${problem}.\n"
    "   Debian, Ubuntu:  apt install g++\n"
    "   Fedora, RHEL:    dnf install gcc-c++\n"
    "   conda:           conda install -c conda-forge cxx-compiler\n"
    " To choose among several, name one in CXX, as in CXX=g++-12.")
endfunction()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  refuse_compiler("no working C++ compiler was found")
endif()
enable_language(CXX)
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS "${oldest_${CMAKE_CXX_COMPILER_ID}}")
  refuse_compiler("${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}")
endif()
