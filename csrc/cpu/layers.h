// Per-example gradients of layers, their norms and their weighted sums, on threads. Every array is
// dense, with the examples on its first axis. The bits do not depend on the thread count.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace lsops::cpu {

// One spatial axis of a convolution. Output o and tap k read input o stride + k dilation - padding.
struct ConvAxis {
  int64_t input = 1, output = 1, kernel = 1, stride = 1, padding = 0, dilation = 1;

  int64_t span() const { return (output - 1) * stride + (kernel - 1) * dilation + 1; }
};

struct ConvShape {
  int64_t examples, groups;
  int64_t channels, filters;  // in each group
  std::array<ConvAxis, 3> axes;
  bool grad_channels_last = false;
  bool input_channels_last = false;  // only with one group
};

// Example b's gradient is the outer product of left[b] and right[b]. Without `left` it is right[b].
template <class Real>
struct OuterProducts {
  const Real* left;
  int64_t height;
  const Real* right;
  int64_t width;
  Real* sum;  // null if the term only counts towards the norm
};

// factors[b] = scale min(1, bound / (scale norm + 1e-6)), where the squared norm is that of the
// terms, plus others[b].
struct Clipping {
  int64_t examples;
  const double* others;  // may be null
  double bound, scale;
  bool accumulate;
  double* factors;
};

template <class Real>
struct LayerGradients {
  static void convolution(const ConvShape& shape, const Real* grad, const Real* x, Real* out,
                          int threads);
  static void layer_norm(const Real* grad, const Real* x, const std::array<int64_t, 3>& shape,
                         double eps, bool centred, Real* weight, Real* bias, int threads);
  static void group_norm(const Real* grad, const Real* x, const std::array<int64_t, 3>& shape,
                         int64_t groups, double eps, Real* weight, Real* bias, int threads);

  // out[b] = x[b] x[b]^T, of which only one half is computed.
  static void grams(const Real* x, const std::array<int64_t, 3>& shape, Real* out, int threads);

  // Finds each example's factor, and adds the examples times it to the terms that have a sum. An
  // example whose norm is not finite gets the factor zero, and is left out.
  static void clip(const std::vector<OuterProducts<Real>>& terms, const Clipping& clipping,
                   int threads);
};

}  // namespace lsops::cpu
