// Each checks everything, and returns false with nothing changed if a tensor is not plain.
#include "bindings/layers.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <deque>
#include <optional>

#include "cpu/clip_outer.h"
#include "cpu/layers.h"

namespace lsops {
namespace {

constexpr int64_t kLargestSetting = int64_t{1} << 20;
constexpr int64_t kLongestRow = 64;              // beyond it, torch's product is as fast
constexpr double kLargestPaddedInput = 1 << 24;  // elements of one group of one example

bool has_channels_last(const Tensor& tensor) {
  const std::optional<Layout>& layout = tensor.layout();
  return layout && !layout->contiguous() && layout->channels == tensor.shape(1) &&
         tensor.shape(0) * layout->channels * layout->positions == tensor.size();
}

// The tensors of one call, which have one floating-point type.
class Operands {
 public:
  const Tensor& read(py::handle object, const char* name) { return add(object, name, false); }
  const Tensor& written(py::handle object, const char* name) { return add(object, name, true); }

  // As `read`, for a tensor that may also have its channels last.
  const Tensor& images(py::handle object, const char* name) {
    return add(object, name, false, true);
  }

  // One number for each example, in float64 whatever the type of the others.
  const Tensor& numbers(py::handle object, const char* name, bool is_written) {
    const Tensor& tensor = note(object, name, is_written);
    insist(tensor.dtype() == DType::float64, "norms and factors must be float64");
    return tensor;
  }

  // Calls work(Real{}, threads).
  template <class Work>
  bool run(const Work& work) {
    footprint_.require_no_overlap();
    if (!is_plain_ || typed_ == nullptr) return false;
    const bool is_double = typed_->dtype() == DType::float64;
    footprint_.run([&](const Context& context) {
      is_double ? work(double{}, context.threads) : work(float{}, context.threads);
    });
    return true;
  }

 private:
  const Tensor& note(py::handle object, const char* name, bool is_written, bool is_image = false) {
    const Tensor& tensor = tensors_.emplace_back(object, name);
    is_written ? footprint_.writes(tensor) : footprint_.reads(tensor);
    is_plain_ = is_plain_ && (tensor.is_plain() || (is_image && has_channels_last(tensor)));
    return tensor;
  }

  const Tensor& add(py::handle object, const char* name, bool is_written, bool is_image = false) {
    const Tensor& tensor = note(object, name, is_written, is_image);
    if (typed_ == nullptr) typed_ = &tensor;
    const DType dtype = tensor.dtype();
    is_plain_ = is_plain_ && dtype == typed_->dtype() &&
                (dtype == DType::float32 || dtype == DType::float64);
    return tensor;
  }

  std::deque<Tensor> tensors_;
  Footprint footprint_;
  const Tensor* typed_ = nullptr;
  bool is_plain_ = true;
};

template <class Real>
Real* values(const Tensor& tensor) {
  return reinterpret_cast<Real*>(tensor.data());
}

using Sizes = std::vector<int64_t>;

bool conv_grad_samples(py::handle grad_object, py::handle x_object, py::handle out_object,
                       const Sizes& stride, const Sizes& padding, const Sizes& dilation) {
  Operands operands;
  const Tensor& grad = operands.images(grad_object, "grad");
  const Tensor& x = operands.images(x_object, "input");
  const Tensor& out = operands.written(out_object, "out");
  const int count = x.ndim() - 2;
  insist(count >= 1 && count <= 3 && grad.ndim() == x.ndim() && out.ndim() == x.ndim() + 1 &&
             stride.size() == size_t(count) && padding.size() == size_t(count) &&
             dilation.size() == size_t(count),
         "a convolution has one to three axes, with a stride, padding and dilation for each");
  if (grad.size() == 0 || x.size() == 0 || out.size() == 0) return false;
  const int64_t groups = x.shape(1) / out.shape(2);
  insist(grad.shape(0) == x.shape(0) && out.shape(0) == x.shape(0) &&
             out.shape(1) == grad.shape(1) && groups * out.shape(2) == x.shape(1) &&
             grad.shape(1) % groups == 0,
         "out must have the shape (examples, filters, channels / groups, *kernel)");
  cpu::ConvShape shape{x.shape(0), groups, out.shape(2), grad.shape(1) / groups, {}};
  shape.grad_channels_last = has_channels_last(grad);
  shape.input_channels_last = has_channels_last(x);
  if (shape.input_channels_last && groups > 1) return false;
  auto padded = double(shape.channels);
  for (int i = 0; i < count; ++i) {
    const auto k = size_t(i);
    insist(stride[k] > 0 && dilation[k] > 0 && padding[k] >= 0,
           "strides and dilations must be positive, and paddings at least 0");
    if (std::max({stride[k], padding[k], dilation[k]}) > kLargestSetting) return false;
    cpu::ConvAxis& axis = shape.axes[3 - size_t(count) + k];
    axis = {x.shape(2 + i), grad.shape(2 + i), out.shape(3 + i),
            stride[k],      padding[k],        dilation[k]};
    padded *= double(axis.span());
  }
  if (padded > kLargestPaddedInput) return false;
  return operands.run([&](auto zero, int threads) {
    using Real = decltype(zero);
    cpu::LayerGradients<Real>::convolution(shape, values<Real>(grad), values<Real>(x),
                                           values<Real>(out), threads);
  });
}

// Without `groups`, over the last axis, as a layer norm.
bool norm_grad_samples(py::handle grad_object, py::handle x_object, py::handle weight_object,
                       py::handle bias_object, std::optional<int64_t> groups, double eps,
                       bool centred) {
  Operands operands;
  const Tensor& grad = operands.read(grad_object, "grad");
  const Tensor& x = operands.read(x_object, "input");
  const Tensor& weight = operands.written(weight_object, "weight");
  const Tensor& bias = operands.written(bias_object, "bias");
  grad.require_shape_of(x);
  bias.require_shape_of(weight);
  insist(x.ndim() == 3 && weight.ndim() == 2 && weight.shape(0) == x.shape(0) &&
             weight.shape(1) == x.shape(groups ? 1 : 2),
         "the input must have three axes, and the results one row for each example");
  insist(!groups || (*groups > 0 && x.shape(1) % *groups == 0),
         "the number of groups must divide that of the channels");
  if (x.size() == 0) return false;
  const std::array shape{x.shape(0), x.shape(1), x.shape(2)};
  return operands.run([&](auto zero, int threads) {
    using Real = decltype(zero);
    using Gradients = cpu::LayerGradients<Real>;
    Real *const to_weight = values<Real>(weight), *const to_bias = values<Real>(bias);
    if (groups) {
      Gradients::group_norm(values<Real>(grad), values<Real>(x), shape, *groups, eps, to_weight,
                            to_bias, threads);
    } else {
      Gradients::layer_norm(values<Real>(grad), values<Real>(x), shape, eps, centred, to_weight,
                            to_bias, threads);
    }
  });
}

bool gram_matrices(py::handle x_object, py::handle out_object) {
  Operands operands;
  const Tensor& x = operands.read(x_object, "input");
  const Tensor& out = operands.written(out_object, "out");
  insist(x.ndim() == 3 && out.ndim() == 3 && out.shape(0) == x.shape(0) &&
             out.shape(1) == x.shape(1) && out.shape(2) == x.shape(1),
         "the input must have three axes, and out the shape (examples, positions, positions)");
  if (x.size() == 0) return false;
  const std::array shape{x.shape(0), x.shape(1), x.shape(2)};
  return operands.run([&](auto zero, int threads) {
    using Real = decltype(zero);
    cpu::LayerGradients<Real>::grams(values<Real>(x), shape, values<Real>(out), threads);
  });
}

bool row_products(py::handle x_object, py::handle matrix_object, py::handle out_object) {
  Operands operands;
  const Tensor& x = operands.read(x_object, "input");
  const Tensor& matrix = operands.read(matrix_object, "matrix");
  const Tensor& out = operands.written(out_object, "out");
  out.require_shape_of(x);
  insist(x.ndim() == 2 && matrix.ndim() == 2 && matrix.shape(0) == x.shape(1) &&
             matrix.shape(1) == x.shape(1),
         "the input must have two axes, and the matrix be a square of its rows' length");
  if (x.size() == 0 || x.shape(1) > kLongestRow) return false;
  return operands.run([&](auto zero, int threads) {
    using Real = decltype(zero);
    cpu::LayerGradients<Real>::row_products(values<Real>(x), values<Real>(matrix), x.shape(0),
                                            x.shape(1), values<Real>(out), threads);
  });
}

// A null `left` is a factor of 1, and a null `sum` is not added to.
struct Term {
  const Tensor *left, *right, *sum;
  int64_t height, width;
};

bool clip_outer(const Objects& sums, const Objects& lefts, const Objects& rights,
                py::handle factor_object, py::handle other_object, double bound, double scale,
                bool accumulate, bool automatic, int64_t group, py::handle norm_object) {
  Operands operands;
  const Tensor& factors = operands.numbers(factor_object, "factors", true);
  const Tensor* others =
      other_object.is_none() ? nullptr : &operands.numbers(other_object, "others", false);
  if (others != nullptr) others->require_shape_of(factors);
  const Tensor* norms =
      norm_object.is_none() ? nullptr : &operands.numbers(norm_object, "norms", true);
  if (norms != nullptr) norms->require_shape_of(factors);
  insist(sums.size() == rights.size() && lefts.size() == rights.size(),
         "lefts and rights must be equally long, and sums no longer");
  const int64_t examples = factors.size();
  insist(group > 0 && examples % group == 0, "group must divide the number of examples");
  if (examples == 0 || group > cpu::kLargestGroup) return false;
  const auto row_length = [&](const Tensor& factor) {
    insist(factor.ndim() > 0 && factor.shape(0) == examples,
           "every left and right must have one row for each example");
    return factor.size() / examples;
  };
  std::vector<Term> terms(rights.size());
  for (size_t i = 0; i < terms.size(); ++i) {
    Term& term = terms[i];
    term.left = lefts[i].is_none() ? nullptr : &operands.read(lefts[i], "lefts");
    term.right = &operands.read(rights[i], "rights");
    term.sum = sums[i].is_none() ? nullptr : &operands.written(sums[i], "sums");
    term.height = term.left == nullptr ? 1 : row_length(*term.left);
    term.width = row_length(*term.right);
    insist(
        term.sum == nullptr || double(term.sum->size()) == double(term.height) * double(term.width),
        "each sum must have the size of its outer product");
  }
  return operands.run([&](auto zero, int threads) {
    using Real = decltype(zero);
    const auto data = [](const Tensor* tensor) {
      return tensor == nullptr ? nullptr : values<Real>(*tensor);
    };
    std::vector<cpu::OuterProducts<Real>> typed;
    typed.reserve(terms.size());
    for (const Term& term : terms) {
      typed.push_back({data(term.left), term.height, data(term.right), term.width, data(term.sum)});
    }
    const double* given = others == nullptr ? nullptr : values<double>(*others);
    const cpu::Clipping clipping{examples,
                                 group,
                                 given,
                                 bound,
                                 scale,
                                 accumulate,
                                 automatic,
                                 values<double>(factors),
                                 norms == nullptr ? nullptr : values<double>(*norms)};
    cpu::clip_outer(typed, clipping, threads);
  });
}

}  // namespace

void bind_layers(py::module_& module) {
  module.def("conv_grad_samples", &conv_grad_samples);
  module.def("norm_grad_samples", &norm_grad_samples);
  module.def("gram_matrices", &gram_matrices);
  module.def("row_products", &row_products);
  module.def("clip_outer", &clip_outer);
}

}  // namespace lsops
