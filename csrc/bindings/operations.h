// The operations as Python calls them. Each checks all its arguments, and then either does the
// work and returns true, or returns false with nothing changed: some tensor is not plain, or the
// smoothing does not fit one pass.
#pragma once

#include <optional>
#include <tuple>
#include <variant>

#include "bindings/tensor.h"

namespace lsops {

// stream, scale, laplace, secure_mode
using NoiseArguments = std::tuple<py::object, double, bool, bool>;
// lr, momentum, dampening, weight_decay, nesterov
using RuleArguments = std::tuple<double, double, double, double, bool>;
// One for all tensors together, or one each.
using Bounds = std::variant<double, std::vector<double>>;

// `out` may be `x`; any other overlap returns false.
bool solve(const py::object& x, const py::object& out, double sigma, int64_t order, int dim,
           bool fft);

bool smooth(const Objects& tensors, double sigma, int64_t order, bool layerwise);

bool add_noise(const Objects& tensors, const NoiseArguments& noise, bool accumulate);

bool clip_sum(const Objects& sums, const Objects& grad_samples, const Bounds& bounds, bool l1,
              bool accumulate);

bool sgd_step(const Objects& params, const Objects& grads, const Objects& momentum_buffers,
              const std::optional<std::vector<bool>>& first_step, const RuleArguments& rule,
              double gain, const std::optional<NoiseArguments>& noise, double sigma, int64_t order,
              bool layerwise, bool check_only);

bool fft_fits(double sigma, int64_t order, bool float64);

StreamState* stream_state(const Tensor& stream);

// Each back end adds what only it has.
void bind_backend(py::module_& module);

}  // namespace lsops
