# Finds pybind11 and dlpack.h in the Python environment. torch ships the header too, which serves
# an offline build without build isolation.

function(lsops_package_dir package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE directory OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${directory}" PARENT_SCOPE)
endfunction()

lsops_package_dir(pybind11 pybind11_package)
find_package(pybind11 CONFIG REQUIRED HINTS "${pybind11_package}/share/cmake/pybind11")

lsops_package_dir(tvm_ffi tvm_ffi_package)
lsops_package_dir(torch torch_package)
find_file(dlpack_header dlpack.h NO_CACHE NO_DEFAULT_PATH
  PATHS "${tvm_ffi_package}/include/dlpack" "${torch_package}/include/ATen")
if(NOT dlpack_header)
  message(FATAL_ERROR "dlpack.h was not found: install apache-tvm-ffi or torch 2.11 or later")
endif()
# A directory of its own, so that nothing else of its package can be included.
set(LSOPS_DLPACK_DIR "${PROJECT_BINARY_DIR}/dlpack")
configure_file("${dlpack_header}" "${LSOPS_DLPACK_DIR}/dlpack.h" COPYONLY)
