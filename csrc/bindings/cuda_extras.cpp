// What only the CUDA module has.
#include "bindings/operations.h"
#include "cuda/driver.h"

namespace lsops {

void bind_backend(py::module_& module) {
  module.def("runtime_version", &cuda::runtime_version);
  module.def("driver_version", &cuda::driver_version);
  module.def("device_problem", &cuda::device_problem);
}

}  // namespace lsops
