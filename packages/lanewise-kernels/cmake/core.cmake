# The extension module `lanewise_kernels._core`.

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
set(kernel_sources ${sources})
list(FILTER kernel_sources INCLUDE REGEX "_kernel\\.cpp$")
list(FILTER sources EXCLUDE REGEX "_kernel\\.cpp$")

nanobind_add_module(_core NOMINSIZE ${sources})
target_include_directories(_core PRIVATE csrc)
target_compile_options(_core PRIVATE -Wall -Wextra)
target_link_libraries(_core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

# Narrowest first: the linker keeps the first copy of an inline function that several objects
# share, so code for an older CPU never calls a copy that was compiled for a newer one.
set(isas portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  # Here it serves only CPUs without AVX2, and at -O3 it takes longer to build than both others.
  set(portable_flags -O2)
endif()
set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -mprefer-vector-width=512)

# Their loops are unrolled by hand. -O3 would copy each for every flag that it tests.
file(GLOB segment_kernels csrc/segment/*_kernel.cpp)
set_source_files_properties(${segment_kernels} PROPERTIES COMPILE_OPTIONS -O2)

foreach(isa IN LISTS isas)
  add_library(kernels_${isa} OBJECT ${kernel_sources})
  target_include_directories(kernels_${isa} PRIVATE csrc)
  target_compile_definitions(kernels_${isa} PRIVATE LANEWISE_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -Wall -Wextra -Wno-psabi ${${isa}_flags})
  target_link_libraries(_core PRIVATE kernels_${isa})
endforeach()

install(TARGETS _core LIBRARY DESTINATION lanewise_kernels)
