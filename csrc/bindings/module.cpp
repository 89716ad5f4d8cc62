// The Python module, built once for each back end.
#include <pybind11/stl.h>

#include "bindings/layers.h"
#include "bindings/operations.h"
#include "bindings/overlap.h"

PYBIND11_MODULE(LSOPS_MODULE, module) {
  using namespace lsops;
  using namespace pybind11::literals;
  module.attr("version") = LSOPS_VERSION;
  module.def("solve", &solve, "x"_a, "out"_a, "sigma"_a, "order"_a, "dim"_a, "fft"_a,
             "reflect"_a = false, "sigmas"_a = py::none());
  module.def("whittaker", &smooth_lines);
  module.attr("whittaker_range") =
      py::make_tuple(WhittakerWork::kSmallest, WhittakerWork::kLargest);
  module.def("smooth", &smooth, "tensors"_a, "sigma"_a, "order"_a, "layerwise"_a,
             "grids"_a = py::none());
  module.def("add_noise", &add_noise);
  module.def("clip_sum", &clip_sum);
  module.def("sgd_step", &sgd_step, "operands"_a, "source"_a, "rule"_a, "check_only"_a = false);
  module.def("adam_step", &adam_step, "operands"_a, "source"_a, "rule"_a, "check_only"_a = false);
  module.def("fft_fits", &fft_fits);
  module.def("reach", &filter_reach);
  module.def("is_plain", [](py::handle tensor) { return Tensor(tensor, "tensor").is_plain(); });
  module.def("require_writable", &require_writable);
  bind_layers(module);
  bind_backend(module);
}
