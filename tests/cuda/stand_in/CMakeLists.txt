# The CUDA kernels, built by the C++ compiler against this directory's headers, as a module that
# takes CPU tensors. It is never installed.
add_library(stand_in_scheduler OBJECT scheduler.cpp)
target_link_libraries(stand_in_scheduler PRIVATE lsops_options)
target_compile_options(stand_in_scheduler PRIVATE -U_FORTIFY_SOURCE)
set_source_files_properties(scheduler.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-fno-sanitize=all;-fcf-protection=none")

set_source_files_properties(${LSOPS_CUDA_SOURCES} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-Wno-unknown-pragmas;-fno-strict-aliasing")
# The bindings would take most of the build's time, and the CPU module's build sanitizes them. So
# they are one unit here, and neither optimized nor sanitized.
set(bindings cuda_layers.cpp module.cpp operations.cpp tensor.cpp)
list(TRANSFORM bindings PREPEND "${PROJECT_SOURCE_DIR}/csrc/bindings/")
list(APPEND bindings "${CMAKE_CURRENT_SOURCE_DIR}/extras.cpp")
set_source_files_properties(${bindings} PROPERTIES HEADER_FILE_ONLY ON)
list(TRANSFORM bindings REPLACE "(.+)" "#include \"\\1\"\n" OUTPUT_VARIABLE includes)
list(JOIN includes "" includes)
set(unit "${CMAKE_CURRENT_BINARY_DIR}/bindings.cpp")
file(CONFIGURE OUTPUT "${unit}" CONTENT "${includes}")
set_source_files_properties("${unit}" PROPERTIES COMPILE_OPTIONS "-O0;-g0;-fno-sanitize=all")
lsops_add_module(_cuda_on_host kDLCPU "${unit}" driver.cpp ${LSOPS_CUDA_SOURCES})
target_include_directories(_cuda_on_host BEFORE PRIVATE .)
target_link_libraries(_cuda_on_host PRIVATE stand_in_scheduler ${CMAKE_DL_LIBS})
set_target_properties(_cuda_on_host PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
