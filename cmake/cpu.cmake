# lsops._cpu: the drivers once, and the vector kernels once for each instruction set.

lsops_add_module(_cpu kDLCPU
  csrc/bindings/cpu_extras.cpp
  csrc/bindings/layers.cpp
  csrc/cpu/clip.cpp
  csrc/cpu/clip_outer.cpp
  csrc/cpu/dispatch.cpp
  csrc/cpu/fft_plan.cpp
  csrc/cpu/layers.cpp
  csrc/cpu/parallel.cpp
  csrc/cpu/solve.cpp
  csrc/cpu/step.cpp
  csrc/cpu/whittaker.cpp)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(_cpu PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found: the CPU kernels will use one thread")
endif()

# On x86, GCC interleaves ChaCha20's independent chains only when asked. The sweeps lose by it.
set_source_files_properties(csrc/cpu/simd/noise.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

function(lsops_add_kernels name vector_bytes)
  add_library(kernels_${name} OBJECT
    csrc/cpu/simd/kernels.cpp csrc/cpu/simd/layers.cpp csrc/cpu/simd/noise.cpp
    csrc/cpu/simd/whittaker.cpp)
  target_compile_definitions(kernels_${name} PRIVATE
    LSOPS_ISA=${name} LSOPS_VECTOR_BYTES=${vector_bytes})
  # A short loop's speed otherwise moves by a sixth with where it happens to lie.
  target_compile_options(kernels_${name} PRIVATE
    -ffp-contract=fast -fno-math-errno -falign-loops=32 ${ARGN})
  target_link_libraries(kernels_${name} PRIVATE lsops_options)
  target_link_libraries(_cpu PRIVATE kernels_${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(_cpu PRIVATE LSOPS_HAS_${upper})
endfunction()

lsops_add_kernels(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  lsops_add_kernels(avx2 32 ${avx2})
  lsops_add_kernels(avx512 64 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(LSOPS_TEST_KERNELS)
    lsops_add_kernels(avx2_wide 64 ${avx2} -Wno-psabi)
  endif()
endif()
