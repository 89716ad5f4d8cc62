// The operations as Python calls them. Each checks all its arguments, and then either does the
// work and returns true, or returns false with nothing changed: the kernels do not serve some
// tensor's layout, or the smoothing does not fit one pass.
#pragma once

#include <optional>
#include <tuple>
#include <variant>

#include "bindings/tensor.h"

namespace lsops {

// The named tuples of _ops/arguments.py.
// stream, scale, laplace, secure_mode, lag
using NoiseArguments = std::tuple<py::object, double, bool, bool, int64_t>;
// params, grads, each state's list, noisy_grads
using Operands = std::tuple<Objects, Objects, std::vector<Objects>, std::optional<Objects>>;
// each tensor's last axes as (size, solved), reflect
using GridArguments = std::tuple<std::vector<std::vector<std::pair<int64_t, bool>>>, bool>;
// grad_scale, maximize, noise, sigma, order, layerwise, grids
using SourceArguments = std::tuple<double, bool, std::optional<NoiseArguments>, double, int64_t,
                                   bool, std::optional<GridArguments>>;
// lr, momentum, dampening, weight_decay, nesterov, first_step
using SgdArguments =
    std::tuple<double, double, double, double, bool, std::optional<std::vector<bool>>>;
// lr, beta1, beta2, eps, weight_decay, decoupled, steps taken so far
using AdamArguments = std::tuple<double, double, double, double, double, bool, std::vector<double>>;

// One for all tensors together, or one each.
using Bounds = std::variant<double, std::vector<double>>;

// `out` may be `x`; any other overlap returns false. `sigmas` is None, or a float64 tensor with a
// sigma for each line. It and `reflect` need Thomas's method.
bool solve(const py::object& x, const py::object& out, double sigma, int64_t order, int dim,
           bool fft, bool reflect, const py::object& sigmas);

// All are float64, of one (outer, size, inner) shape. `out` is contiguous, and the others may have
// any strides. WhittakerWork has the rest.
bool smooth_lines(const py::object& y, const py::object& weights, const py::object& sigmas,
                  const py::object& out, int64_t order, bool premultiplied);

bool smooth(const Objects& tensors, double sigma, int64_t order, bool layerwise,
            const std::optional<GridArguments>& grids);

bool add_noise(const Objects& tensors, const NoiseArguments& noise, bool accumulate);

bool clip_sum(const Objects& sums, const Objects& grad_samples, const Bounds& bounds, bool l1,
              bool accumulate, bool automatic);

bool sgd_step(const Operands& operands, const SourceArguments& source, const SgdArguments& numbers,
              bool check_only);

// The third state's list is empty without amsgrad.
bool adam_step(const Operands& operands, const SourceArguments& source,
               const AdamArguments& numbers, bool check_only);

bool fft_fits(double sigma, int64_t order, bool float64);
double filter_reach(double sigma, int64_t order, bool float64);

StreamState* stream_state(const Tensor& stream);

// Each back end adds what only it has.
void bind_backend(py::module_& module);

}  // namespace lsops
