# The CUDA back end, as the module lsops._cuda.
if(DEFINED ENV{LSOPS_CUDA})
  set(LSOPS_CUDA "$ENV{LSOPS_CUDA}" CACHE STRING "" FORCE)
endif()
set(LSOPS_CUDA AUTO CACHE STRING "Build the CUDA kernels: AUTO (if nvcc works), ON or OFF")
option(LSOPS_CUDA_ON_HOST "Also build the CUDA kernels for the host, to test them there" OFF)
string(TOUPPER "${LSOPS_CUDA}" cuda_mode)
if(NOT cuda_mode MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "LSOPS_CUDA must be AUTO, ON or OFF, got '${LSOPS_CUDA}'")
endif()

set(LSOPS_CUDA_SOURCES
  clip.cu direct.cu fft.cu small_grids.cu solve.cu step.cu strided.cu terms.cu tile.cu
  whittaker.cu)
list(TRANSFORM LSOPS_CUDA_SOURCES PREPEND "${PROJECT_SOURCE_DIR}/csrc/cuda/")

if(LSOPS_CUDA_ON_HOST)
  add_subdirectory(tests/cuda/stand_in EXCLUDE_FROM_ALL)
endif()
if(cuda_mode STREQUAL "OFF")
  return()
endif()

macro(lsops_without_cuda reason)
  if(cuda_mode STREQUAL "ON")
    message(FATAL_ERROR "LSOPS_CUDA is ON, but ${reason}")
  endif()
  message(STATUS "lsops: building without CUDA: ${reason}")
  return()
endmacro()

# NVIDIA's wheels come first, since lsops_backend.py asks for them only if no other nvcc will do.
lsops_package_dir(nvidia.cu13 cuda_wheels)
set(cuda_hints ${cuda_wheels} "$ENV{CUDA_HOME}" "$ENV{CUDA_PATH}")
if(DEFINED ENV{CUDACXX} AND NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
endif()
find_program(CMAKE_CUDA_COMPILER nvcc HINTS ${cuda_hints} PATHS /usr/local/cuda PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  lsops_without_cuda("nvcc was not found; put it on PATH or set CUDACXX")
endif()

execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_banner ERROR_QUIET)
string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" nvcc_release "${nvcc_banner}")
set(nvcc_release "${CMAKE_MATCH_1}")
if(NOT nvcc_release OR nvcc_release VERSION_LESS 12.1)  # for arguments of more than 4 KB
  lsops_without_cuda("${CMAKE_CUDA_COMPILER} is not nvcc 12.1 or later")
endif()

# The wheels keep the runtime in lib, and their nvcc looks in lib64.
cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH nvcc_folder)
if(EXISTS "${nvcc_folder}/../lib/libcudart_static.a")
  set(cuda_libraries "${nvcc_folder}/../lib")
  string(JOIN ":" library_path "${cuda_libraries}" $ENV{LIBRARY_PATH})
  set(ENV{LIBRARY_PATH} "${library_path}")
endif()

# The architectures of this machine's GPUs, or none if nvcc does not know them all.
function(lsops_visible_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listing RESULT_VARIABLE failed ERROR_QUIET TIMEOUT 60)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" gpus "${listing}")
  string(REPLACE "." "" gpus "${gpus}")
  list(REMOVE_DUPLICATES gpus)
  foreach(gpu ${gpus})
    if(failed OR NOT known MATCHES "sm_${gpu}\n")
      return()
    endif()
  endforeach()
  set(${result} ${gpus} PARENT_SCOPE)
endfunction()

# Machine code for those, or else for each generation, and PTX for those to come.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  lsops_visible_gpus(visible_gpus)
  if(visible_gpus)
    set(CMAKE_CUDA_ARCHITECTURES ${visible_gpus})
  elseif(nvcc_release VERSION_LESS 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90 100-real 120-real)
  endif()
endif()

# enable_language() fails the whole build where nvcc rejects the host compiler or lacks a header or
# a library, so try a project of its own first.
if(NOT LSOPS_WORKING_NVCC STREQUAL CMAKE_CUDA_COMPILER)
  set(trial "${PROJECT_BINARY_DIR}/cuda_trial")
  file(REMOVE_RECURSE "${trial}")
  file(WRITE "${trial}/trial.cu"
    "#include <cuda_bf16.h>\n#include <complex>\n#include <functional>\n"
    "__global__ void kernel() {}\nint main() { kernel<<<1, 1>>>(); }\n")
  file(WRITE "${trial}/CMakeLists.txt"
    "cmake_minimum_required(VERSION 3.24)\nproject(trial LANGUAGES CUDA)\n"
    "set(CMAKE_CUDA_STANDARD 17)\n"
    "try_compile(built \${PROJECT_BINARY_DIR} \${PROJECT_SOURCE_DIR}/trial.cu OUTPUT_VARIABLE log)\n"
    "if(NOT built)\n  message(FATAL_ERROR \"\${log}\")\nendif()\n")
  set(trial_options "-DCMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER}")
  foreach(name CMAKE_MAKE_PROGRAM CMAKE_CUDA_HOST_COMPILER CMAKE_CUDA_FLAGS)
    if(${name})
      list(APPEND trial_options "-D${name}=${${name}}")
    endif()
  endforeach()
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${trial}" -B "${trial}/build" -G "${CMAKE_GENERATOR}"
      ${trial_options}
    RESULT_VARIABLE trial_failed OUTPUT_QUIET ERROR_VARIABLE trial_errors)
  if(trial_failed)
    message(STATUS "${trial_errors}")
    lsops_without_cuda("${CMAKE_CUDA_COMPILER} cannot build a small program; its errors are above")
  endif()
  set(LSOPS_WORKING_NVCC "${CMAKE_CUDA_COMPILER}" CACHE INTERNAL "")
endif()

set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
message(STATUS "lsops: building for CUDA ${CMAKE_CUDA_ARCHITECTURES} with ${CMAKE_CUDA_COMPILER}")

lsops_add_module(_cuda kDLCUDA "${PROJECT_SOURCE_DIR}/csrc/bindings/cuda_extras.cpp"
  "${PROJECT_SOURCE_DIR}/csrc/bindings/cuda_layers.cpp"
  "${PROJECT_SOURCE_DIR}/csrc/cuda/driver.cu" ${LSOPS_CUDA_SOURCES})
target_link_directories(_cuda PRIVATE ${cuda_libraries})
target_link_libraries(_cuda PRIVATE ${CMAKE_DL_LIBS})
set(cuda_warnings -Xcompiler=-Wall,-Wextra)
if(LSOPS_WERROR)
  list(APPEND cuda_warnings -Werror=all-warnings -Xcompiler=-Werror)
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_warnings}>")
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Our runtime must never bind to torch's, which may be of another version.
  target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
endif()
