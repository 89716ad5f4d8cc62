// The Python module, built once for each back end.
#include <pybind11/stl.h>

#include "bindings/operations.h"

PYBIND11_MODULE(LSOPS_MODULE, module) {
  using namespace lsops;
  module.attr("version") = LSOPS_VERSION;
  module.def("solve", &solve);
  module.def("smooth", &smooth);
  module.def("add_noise", &add_noise);
  module.def("clip_sum", &clip_sum);
  module.def("sgd_step", &sgd_step);
  module.def("fft_fits", &fft_fits);
  module.def("is_plain", [](py::handle tensor) { return Tensor(tensor, "tensor").is_plain(); });
  bind_backend(module);
}
