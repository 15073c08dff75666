# Builds the CPU core where this machine can, and otherwise installs the reason in its place.
cmake_minimum_required(VERSION 3.18...3.31)
project(lanewise_kernels LANGUAGES NONE)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

string(TOLOWER "$ENV{LANEWISE_CPU_CORE}" wanted)
string(STRIP "${wanted}" wanted)
if(NOT wanted MATCHES "^(auto|required|off)?$")
  message(FATAL_ERROR "LANEWISE_CPU_CORE must be auto, required or off, not '${wanted}'.")
endif()

include(cmake/prerequisites.cmake)
if(NOT obstacle)
  include(cmake/core.cmake)
elseif(wanted STREQUAL "required")
  message(FATAL_ERROR "The CPU core cannot be built, because ${obstacle}.")
else()
  message(WARNING "Installing without the CPU core, because ${obstacle}.")
  file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/why_no_core.txt" "${obstacle}\n")
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/why_no_core.txt" DESTINATION lanewise_kernels)
endif()
