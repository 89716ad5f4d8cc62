// The kernels behind one-pass clipping. Every array is dense, with the examples on its first axis.
#pragma once

#include "common/backend.h"

namespace lsops::cuda {

// The sums over positions of grad times the normalized x, and of grad, in their math type.
struct LayerNormWork {
  const void *grad, *x;
  DType grad_dtype, x_dtype;
  int64_t examples, positions, features;
  double eps;
  bool centred;
  void *weight, *bias;
};

void layer_norm_samples(const LayerNormWork& work, const Context& context);

// In bfloat16: high = x scale, rounded, and excess = high - x scale. The examples take the scales
// in turn, and one whose scale is zero gets zeros, whatever its values.
struct SplitWork {
  const void* x;
  const float* scales;
  int64_t examples, size, scale_count;
  void *high, *excess;
};

void split_scaled(const SplitWork& work, const Context& context);

}  // namespace lsops::cuda
