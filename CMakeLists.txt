cmake_minimum_required(VERSION 3.24)
if(NOT SKBUILD_PROJECT_VERSION)
  set(SKBUILD_PROJECT_VERSION 0)
endif()
project(lsops VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES CXX)

option(LSOPS_WERROR "Treat compiler warnings as errors" OFF)
option(LSOPS_SANITIZE "Build with the address and undefined-behaviour sanitizers" OFF)
option(LSOPS_TEST_KERNELS "Also build the 16-lane kernels for AVX2, to test them there" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimization would mix the code of different instruction sets.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/dependencies.cmake)

add_library(lsops_options INTERFACE)
target_include_directories(lsops_options INTERFACE "${PROJECT_SOURCE_DIR}/csrc")
target_compile_options(lsops_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wshadow;$<$<BOOL:${LSOPS_WERROR}>:-Werror>>")
if(LSOPS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_definitions(lsops_options INTERFACE LSOPS_SANITIZE)
  target_compile_options(lsops_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  target_link_options(lsops_options INTERFACE ${sanitizers})
endif()

# The bindings as the module lsops.<name>, for tensors on a DLPack device type. The caller adds a
# back end's sources.
function(lsops_add_module name device)
  set(bindings "${PROJECT_SOURCE_DIR}/csrc/bindings")
  set(sources "${bindings}/module.cpp" "${bindings}/operations.cpp" "${bindings}/tensor.cpp" ${ARGN})
  pybind11_add_module(${name} NO_EXTRAS ${sources})
  # As one unit, since most of their compile time is pybind11's headers.
  list(FILTER sources INCLUDE REGEX "csrc/bindings/")
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP bindings)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_definitions(${name} PRIVATE
    LSOPS_MODULE=${name} LSOPS_DEVICE=${device} LSOPS_VERSION="${PROJECT_VERSION}")
  target_include_directories(${name} SYSTEM PRIVATE "${LSOPS_DLPACK_DIR}")
  target_link_libraries(${name} PRIVATE lsops_options)
  install(TARGETS ${name} LIBRARY DESTINATION lsops)
endfunction()

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
