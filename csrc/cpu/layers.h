// Per-example gradients of layers, and their Gram matrices, on threads. Every array is dense,
// with the examples on its first axis. The bits do not depend on the thread count.
#pragma once

#include <array>
#include <cstdint>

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

  // out = x matrix, for `rows` short rows of `points` values.
  static void row_products(const Real* x, const Real* matrix, int64_t rows, int64_t points,
                           Real* out, int threads);
};

}  // namespace lsops::cpu
