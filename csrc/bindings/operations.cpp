#include "bindings/operations.h"

#include <algorithm>
#include <cmath>

#include "common/filter.h"
#include "common/grid.h"
#include "common/noise.h"

namespace lsops {
namespace {

constexpr int kMaxOrder = 8;

double checked(const char* name, double value, bool holds, const char* rule) {
  if (holds && std::isfinite(value)) return value;
  throw py::value_error(std::string(name) + " must be finite" + rule + ", got " +
                        std::string(py::repr(py::float_(value))));
}

double finite(const char* name, double value) { return checked(name, value, true, ""); }

double nonnegative(const char* name, double value) {
  return checked(name, value, value >= 0, " and at least 0");
}

double fraction(const char* name, double value) {
  return checked(name, value, value >= 0 && value < 1, ", at least 0 and below 1");
}

void require_length(const char* name, size_t length, const char* other, size_t expected) {
  if (length == expected) return;
  throw py::value_error(std::string(name) + " has length " + std::to_string(length) + ", but " +
                        other + " has length " + std::to_string(expected));
}

int checked_order(int64_t order, int most) {
  if (order >= 1 && order <= most) return static_cast<int>(order);
  throw py::value_error("order must be an integer from 1 to " + std::to_string(most) + ", got " +
                        std::to_string(order));
}

Filter make_filter(double sigma, int64_t order, bool fft) {
  const int power = checked_order(order, kMaxOrder);
  return {nonnegative("sigma", sigma), power, fft || power > 1 ? Method::fft : Method::thomas};
}

template <class Item>
Lines<Item> lines_of(const Tensor& tensor) {
  return {reinterpret_cast<Item*>(tensor.data()), tensor.stride(0), tensor.stride(1),
          tensor.stride(2)};
}

bool serves(const Filter& filter, DType dtype) {
  return filter.sigma == 0 || filter.method == Method::thomas ||
         backend::fft_fits(filter.sigma, filter.order, dtype);
}

// Of two contiguous tensors.
bool overlap(const Tensor& a, const Tensor& b) {
  return a.data() < b.data() + b.bytes() && b.data() < a.data() + a.bytes();
}

// A StepWork while its tensors are gathered and checked.
class Step {
 public:
  StepWork work;
  Footprint footprint;

  // The ring has no elements if `out` has none, and is then dropped by run().
  Ring& add_ring(const Tensor* in, const Tensor& out) {
    footprint.writes(out);
    const Tensor& source = in != nullptr ? *in : out;
    const DType out_type = out.dtype();
    const DType in_type = source.dtype();
    fits_ = fits_ && (in_type == out_type || in_type == math_type(out_type)) && source.layout() &&
            out.layout() && serves(work.filter, out_type);
    work.rings.push_back({in != nullptr ? in->data() : nullptr, out.data(), out.size(),
                          work.noise.blocks, in_type, out_type, source.layout().value_or(Layout{}),
                          out.layout().value_or(Layout{})});
    work.noise.blocks +=
        static_cast<uint64_t>(work.noise.draws * noise_blocks(out.size(), out_type));
    return work.rings.back();
  }

  // The memory of a tensor that is written along with `param`, element for element.
  void* beside(const Tensor& param, const Tensor& tensor) {
    tensor.require_shape_of(param);
    tensor.require_dtype(param.dtype(), param);
    footprint.writes(tensor);
    fits_ = fits_ && tensor.layout() == param.layout();
    return tensor.data();
  }

  // Before any ring, since their places in the stream depend on it.
  void set_noise(const NoiseArguments& arguments) {
    const auto& [object, scale, laplace, secure_mode, lag] = arguments;
    StreamState* state = stream_state(stream_.emplace(object, "stream"));
    footprint.writes(*stream_);
    work.noise.scale = nonnegative("the noise scale", scale);
    work.noise.stream = scale > 0 ? state : nullptr;
    work.noise.distribution = laplace ? Distribution::laplace : Distribution::normal;
    work.noise.draws = secure_mode && !laplace ? 4 : 1;
    nonnegative("lag", double(lag));
    work.noise.lag = uint64_t(lag);
  }

  // After the last ring.
  void set_grids(const GridArguments& arguments, bool layerwise) {
    const auto& [grids, reflect] = arguments;
    require_length("grids", grids.size(), "the tensors", work.rings.size());
    if (work.filter.sigma == 0) return;
    work.filter.boundary = reflect ? Boundary::reflect : Boundary::periodic;
    fits_ = fits_ && layerwise;
    for (size_t i = 0; i < grids.size(); ++i) {
      int64_t rest = work.rings[i].size;
      if (rest == 0) continue;
      Grid& grid = work.grids.emplace_back();
      for (const auto& [size, solved] : grids[i]) {
        if (size < 1 || rest % size != 0) throw py::value_error("a grid does not fit its tensor");
        rest /= size;
        if (size > 1) grid.push_back({size, solved});
      }
      fits_ = fits_ && points_of(grid) <= kSmallGrid;
    }
  }

  bool run(bool layerwise = true, bool check_only = false) {
    footprint.require_no_overlap();
    if (work.noise.lag != 0 && work.noise.lag < work.noise.blocks) {
      throw py::value_error("lag must be 0, or at least the " + std::to_string(work.noise.blocks) +
                            " blocks that this call draws, so that no draw is used twice in it");
    }
    std::vector<Ring>& rings = work.rings;
    const auto is_empty = [](const Ring& ring) { return ring.size == 0; };
    rings.erase(std::remove_if(rings.begin(), rings.end(), is_empty), rings.end());
    work.joined = !layerwise && rings.size() > 1 && work.filter.sigma > 0;
    for (size_t i = 1; work.joined && i < rings.size(); ++i) {
      fits_ = fits_ && math_type(rings[i].out_type) == math_type(rings[0].out_type);
    }
    if (check_only || !fits_ || !backend::serves(work)) return false;
    if (!work.rings.empty()) {
      footprint.run([&](const Context& context) { backend::step(work, context); });
    }
    return true;
  }

 private:
  std::optional<Tensor> stream_;
  bool fits_ = true;
};

// A step under `rule`. progress_of(i) is how far parameter i has come.
template <class Rule, class ProgressOf>
bool update(const Rule& rule, std::initializer_list<const char*> state_names,
            const ProgressOf& progress_of, const Operands& operands, const SourceArguments& source,
            bool check_only) {
  const auto& [params, grads, states, noisy_grads] = operands;
  const auto& [grad_scale, maximize, noise, sigma, order, layerwise, grids] = source;
  Step step;
  step.work.sink = rule;
  step.work.noisy_gain = finite("grad_scale", grad_scale);
  step.work.gain = maximize ? -grad_scale : grad_scale;
  step.work.filter = make_filter(sigma, order, false);
  if (noise) step.set_noise(*noise);

  const std::vector<Tensor> weights = view_all(params, "params");
  const auto one_for_each = [&](const Objects& objects, const char* name) {
    require_length(name, objects.size(), "params", weights.size());
    return view_all(objects, name);
  };
  const std::vector<Tensor> gradients = one_for_each(grads, "grads");
  std::vector<Tensor> state[kMaxStates];
  for (int k = 0; k < rule.states(); ++k) {
    state[k] = one_for_each(states.at(k), state_names.begin()[k]);
  }
  std::vector<Tensor> kept;
  if (noisy_grads) kept = one_for_each(*noisy_grads, "noisy_grads");

  step.work.rings.reserve(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    gradients[i].require_shape_of(weights[i]);
    step.footprint.reads(gradients[i]);
    Ring& ring = step.add_ring(&gradients[i], weights[i]);
    for (int k = 0; k < rule.states(); ++k) ring.state[k] = step.beside(weights[i], state[k][i]);
    if (noisy_grads) ring.noisy = step.beside(weights[i], kept[i]);
    ring.progress = progress_of(i);
  }
  if (grids) step.set_grids(*grids, layerwise);
  return step.run(layerwise, check_only);
}

}  // namespace

StreamState* stream_state(const Tensor& stream) {
  if (!stream.is_int64() || stream.bytes() != sizeof(StreamState) || !stream.is_plain()) {
    throw py::value_error("stream must be a NoiseStream's state: a contiguous int64 tensor of 6");
  }
  return reinterpret_cast<StreamState*>(stream.data());
}

bool fft_fits(double sigma, int64_t order, bool float64) {
  return serves(make_filter(sigma, order, true), float64 ? DType::float64 : DType::float32);
}

double filter_reach(double sigma, int64_t order, bool float64) {
  const Filter filter = make_filter(sigma, order, false);
  if (filter.sigma == 0) return 0;
  return reach(filter.sigma, filter.order, float64 ? DType::float64 : DType::float32);
}

bool solve(const py::object& x, const py::object& out, double sigma, int64_t order, int dim,
           bool fft, bool reflect, const py::object& sigmas) {
  const Tensor source(x, "x");
  const Tensor target(out, "out");
  target.require_shape_of(source);
  target.require_dtype(source.dtype(), source);
  if (dim < 0 || dim >= std::max(source.ndim(), 1)) throw py::index_error("dim is out of range");
  Footprint footprint;
  footprint.reads(source);
  footprint.writes(target);
  SolveWork work{
      source.data(), target.data(), source.dtype(), 1, 1, 1, make_filter(sigma, order, fft)};
  if (source.size() == 0) return true;
  if (reflect) work.filter.boundary = Boundary::reflect;
  std::optional<Tensor> each;
  if (!sigmas.is_none()) {
    footprint.reads(each.emplace(sigmas, "sigmas"));
    const int64_t lines = source.ndim() == 0 ? 1 : source.size() / source.shape(dim);
    if (each->dtype() != DType::float64 || each->size() != lines) {
      throw py::value_error("sigmas must hold one float64 for each line");
    }
    if (overlap(*each, target)) return false;
    work.sigmas = reinterpret_cast<const double*>(each->data());
  }
  if ((reflect || each) && work.filter.method != Method::thomas) {
    throw py::value_error("reflect and sigmas need Thomas's method");
  }
  if (!footprint.all_plain() || !serves(work.filter, work.dtype)) return false;
  if (overlap(source, target) && work.in != work.out) return false;

  for (int axis = 0; axis < source.ndim(); ++axis) {
    if (axis < dim) work.outer *= source.shape(axis);
    if (axis == dim) work.size = source.shape(axis);
    if (axis > dim) work.inner *= source.shape(axis);
  }
  footprint.run([&](const Context& context) { backend::solve(work, context); });
  return true;
}

bool smooth_lines(const py::object& y, const py::object& weights, const py::object& sigmas,
                  const py::object& out, int64_t order, bool premultiplied) {
  const int power = checked_order(order, WhittakerWork::kMaxOrder);
  const Tensor target(out, "out");
  if (target.ndim() != 3 || target.dtype() != DType::float64) {
    throw py::value_error("out must be a float64 tensor with three axes");
  }
  const Tensor inputs[] = {{y, "y"}, {weights, "weights"}, {sigmas, "sigmas"}};
  Footprint footprint;
  footprint.writes(target);
  bool fits = target.is_plain();
  for (const Tensor& input : inputs) {
    input.require_shape_of(target);
    input.require_dtype(DType::float64, target);
    footprint.reads(input);
    fits = fits && input.is_plain(input.ndim());
  }
  footprint.require_no_overlap();
  if (!fits || target.size() == 0) return fits;
  const WhittakerWork work{lines_of<const double>(inputs[0]),
                           lines_of<const double>(inputs[1]),
                           lines_of<const double>(inputs[2]),
                           lines_of<double>(target),
                           target.shape(0) * target.shape(2),
                           target.shape(1),
                           target.shape(2),
                           power,
                           premultiplied};
  footprint.run([&](const Context& context) { backend::smooth_lines(work, context); });
  return true;
}

bool smooth(const Objects& tensors, double sigma, int64_t order, bool layerwise,
            const std::optional<GridArguments>& grids) {
  const std::vector<Tensor> views = view_all(tensors, "tensors");
  Step step;
  step.work.filter = make_filter(sigma, order, false);
  for (const Tensor& tensor : views) step.add_ring(&tensor, tensor);
  if (grids) step.set_grids(*grids, layerwise);
  if (sigma == 0) step.work.rings.clear();
  return step.run(layerwise);
}

bool add_noise(const Objects& tensors, const NoiseArguments& noise, bool accumulate) {
  const std::vector<Tensor> views = view_all(tensors, "tensors");
  Step step;
  step.set_noise(noise);
  for (const Tensor& tensor : views) step.add_ring(accumulate ? &tensor : nullptr, tensor);
  return step.run();
}

bool sgd_step(const Operands& operands, const SourceArguments& source, const SgdArguments& numbers,
              bool check_only) {
  const auto& [lr, momentum, dampening, weight_decay, nesterov, first_step] = numbers;
  const SgdRule rule{nonnegative("lr", lr), nonnegative("momentum", momentum),
                     finite("dampening", dampening), nonnegative("weight_decay", weight_decay),
                     nesterov};
  if (first_step) {
    require_length("first_step", first_step->size(), "params", std::get<0>(operands).size());
  }
  const auto progress_of = [&fresh = first_step](size_t i) {
    return Progress{{}, fresh && (*fresh)[i]};
  };
  return update(rule, {"momentum_buffers"}, progress_of, operands, source, check_only);
}

bool adam_step(const Operands& operands, const SourceArguments& source,
               const AdamArguments& numbers, bool check_only) {
  const auto& [lr, beta1, beta2, eps, weight_decay, decoupled, steps] = numbers;
  const bool amsgrad = !std::get<2>(operands).at(2).empty();
  const AdamRule rule{nonnegative("lr", lr),
                      fraction("beta1", beta1),
                      fraction("beta2", beta2),
                      nonnegative("eps", eps),
                      nonnegative("weight_decay", weight_decay),
                      decoupled,
                      amsgrad};
  require_length("steps", steps.size(), "params", std::get<0>(operands).size());
  const auto progress_of = [&rule, &taken = steps](size_t i) {
    const double step = nonnegative("each of steps", taken[i]) + 1;
    return Progress{
        {1 / (1 - std::pow(rule.beta1, step)), 1 / std::sqrt(1 - std::pow(rule.beta2, step))},
        false};
  };
  return update(rule, {"exp_avgs", "exp_avg_sqs", "max_exp_avg_sqs"}, progress_of, operands, source,
                check_only);
}

bool clip_sum(const Objects& sums, const Objects& grad_samples, const Bounds& bounds, bool l1,
              bool accumulate, bool automatic) {
  require_length("grad_samples", grad_samples.size(), "sums", sums.size());
  const auto* per_layer = std::get_if<std::vector<double>>(&bounds);
  if (per_layer != nullptr) require_length("max_grad_norm", per_layer->size(), "sums", sums.size());
  const std::vector<Tensor> totals = view_all(sums, "sums");
  const std::vector<Tensor> examples = view_all(grad_samples, "grad_samples");

  ClipWork work{{}, 0, l1 ? Norm::l1 : Norm::l2, per_layer != nullptr, accumulate, automatic};
  Footprint footprint;
  bool types_fit = true;
  for (size_t i = 0; i < totals.size(); ++i) {
    const Tensor& samples = examples[i];
    const Tensor& sum = totals[i];
    samples.require_shape_of(sum, 1);
    if (i == 0) work.batch = samples.shape(0);
    if (samples.shape(0) != work.batch) {
      throw py::value_error(samples.name() + " has batch size " + std::to_string(samples.shape(0)) +
                            ", but grad_samples[0] has " + std::to_string(work.batch));
    }
    if (sum.dtype() != math_type(sum.dtype())) {
      throw py::type_error(sum.name() + " must be float32 or float64: rounding a sum to half " +
                           "precision would let one example move it by more than the bound");
    }
    types_fit = types_fit && sum.dtype() == math_type(samples.dtype());
    const double bound = per_layer != nullptr ? (*per_layer)[i] : std::get<double>(bounds);
    checked("max_grad_norm", bound, bound > 0, " and greater than 0");
    footprint.reads_examples(samples);
    footprint.writes(sum);
    if (sum.size() > 0) {
      work.tensors.push_back({samples.data(), sum.data(), sum.size(),
                              work.batch > 1 ? samples.stride(0) : 0, bound, samples.dtype()});
    }
  }
  footprint.require_no_overlap();
  if (!types_fit || !footprint.all_plain()) return false;
  if (!work.tensors.empty()) {
    footprint.run([&](const Context& context) { backend::clip_sum(work, context); });
  }
  return true;
}

}  // namespace lsops
