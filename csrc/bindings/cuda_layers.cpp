// Each checks everything, and returns false with nothing changed if no kernel serves the tensors.
#include <pybind11/stl.h>

#include <initializer_list>
#include <optional>

#include "bindings/layers.h"
#include "cuda/terms.h"

namespace lsops {
namespace {

using Tensors = std::initializer_list<const Tensor*>;

bool run_if_plain(Tensors read, Tensors written, const std::function<void(const Context&)>& work) {
  Footprint footprint;
  for (const Tensor* tensor : read) footprint.reads(*tensor);
  for (const Tensor* tensor : written) footprint.writes(*tensor);
  footprint.require_no_overlap();
  if (footprint.all_plain()) footprint.run(work);
  return footprint.all_plain();
}

bool norm_grad_samples(py::handle grad_object, py::handle x_object, py::handle weight_object,
                       py::handle bias_object, std::optional<int64_t> groups, double eps,
                       bool centred) {
  const Tensor grad(grad_object, "grad"), x(x_object, "input");
  const Tensor weight(weight_object, "weight"), bias(bias_object, "bias");
  if (groups || x.size() == 0 || math_type(grad.dtype()) != math_type(x.dtype())) return false;
  grad.require_shape_of(x);
  bias.require_shape_of(weight);
  insist(x.ndim() == 3 && weight.ndim() == 2 && weight.shape(0) == x.shape(0) &&
             weight.shape(1) == x.shape(2),
         "the input must have three axes, and the results one row for each example");
  for (const Tensor* result : {&weight, &bias}) result->require_dtype(math_type(x.dtype()), x);
  const cuda::LayerNormWork work{grad.data(), x.data(),      grad.dtype(), x.dtype(),
                                 x.shape(0),  x.shape(1),    x.shape(2),   eps,
                                 centred,     weight.data(), bias.data()};
  return run_if_plain({&grad, &x}, {&weight, &bias},
                      [&](const Context& context) { cuda::layer_norm_samples(work, context); });
}

bool split_scaled(py::handle x_object, py::handle scale_object, py::handle high_object,
                  py::handle excess_object) {
  const Tensor x(x_object, "input"), scales(scale_object, "scales");
  const Tensor high(high_object, "high"), excess(excess_object, "excess");
  if (x.size() == 0 || x.dtype() != DType::bfloat16) return false;
  insist(x.ndim() > 0 && scales.size() > 0 && x.shape(0) % scales.size() == 0,
         "the number of scales must divide that of the examples");
  scales.require_dtype(DType::float32, x);
  for (const Tensor* result : {&high, &excess}) {
    result->require_shape_of(x);
    result->require_dtype(DType::bfloat16, x);
  }
  const cuda::SplitWork work{x.data(),      reinterpret_cast<const float*>(scales.data()),
                             x.shape(0),    x.size() / x.shape(0),
                             scales.size(), high.data(),
                             excess.data()};
  return run_if_plain({&x, &scales}, {&high, &excess},
                      [&](const Context& context) { cuda::split_scaled(work, context); });
}

}  // namespace

void bind_layers(py::module_& module) {
  module.def("norm_grad_samples", &norm_grad_samples);
  module.def("split_scaled", &split_scaled);
}

}  // namespace lsops
