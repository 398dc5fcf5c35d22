cmake_minimum_required(VERSION 3.18)
project(sglang_cohere LANGUAGES CXX)

# PyTorch loads the same OpenMP runtime, so both share one pool of threads.
find_package(OpenMP REQUIRED)

set(SOURCES ${CMAKE_CURRENT_SOURCE_DIR}/python/sglang_cohere/cpu/csrc)

# One library per instruction set, chosen at run time. Never build for the native CPU.
function(add_kernels isa)
  add_library(kernels_${isa} MODULE ${SOURCES}/kernels.cpp)
  set_target_properties(kernels_${isa} PROPERTIES
    PREFIX lib SUFFIX .so CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_features(kernels_${isa} PRIVATE cxx_std_17)
  target_compile_definitions(kernels_${isa} PRIVATE SC_ISA_HEADER="isa/${isa}.h")
  # GCC 12 warns falsely of uninitialised values inside its own AVX-512 header.
  target_compile_options(kernels_${isa} PRIVATE
    -Wall -Wextra -Wno-maybe-uninitialized -Wno-uninitialized -fno-strict-aliasing -fno-math-errno ${ARGN})
  target_link_libraries(kernels_${isa} PRIVATE OpenMP::OpenMP_CXX)
  install(TARGETS kernels_${isa} LIBRARY DESTINATION sglang_cohere/cpu)
endfunction()

add_kernels(portable)
target_sources(kernels_portable PRIVATE ${SOURCES}/detect.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx_vnni ${AVX2} -mavxvnni)
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
  add_kernels(avx512_bf16 ${AVX512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon)
  add_kernels(neon_dot -march=armv8.2-a+dotprod)
  add_kernels(neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()
