# Finds the compiler and Python's headers, or sets `obstacle` to a clause that says what is missing.

if(wanted STREQUAL "off")
  set(obstacle "LANEWISE_CPU_CORE was off")
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE) # A later build in this folder looks again.
  set(obstacle "no working C++ compiler was found (install g++, or name one in CXX)")
  return()
endif()

# Tried on a small program first, since CMake stops at a standard that the compiler does not know.
enable_language(CXX)
if(cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  try_compile(has_cxx20 "${CMAKE_CURRENT_BINARY_DIR}" "${CMAKE_CURRENT_LIST_DIR}/cxx20.cpp")
endif()
if(NOT has_cxx20)
  set(obstacle "${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}) \
lacks C++20 (name GCC 11 or later in CXX)")
  return()
endif()

find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  set(obstacle "Python's headers were not found (install python3-dev)")
endif()
