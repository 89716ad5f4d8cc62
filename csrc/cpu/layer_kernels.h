// The vector kernels behind one-pass clipping: per-example gradients of layers, and their norms.
#pragma once

#include <cstdint>

namespace lsops::cpu {

// One group of a convolution, on vectors that hold one example in each lane. All distances are in
// vectors. Filter f's gradient at tap k sums grad[f][row][i] * input[taps[k] + rows[row] + i step].
struct LaneConvolution {
  const int64_t* taps;
  int64_t tap_count;
  const int64_t* rows;
  int64_t row_count;
  int64_t row_length;
  int64_t step;
};

constexpr int64_t kGramBlock = 48;
constexpr int64_t kSparseRows = 64;
constexpr int64_t kSparseHeight = 128;

template <class Real>
struct SparseScratch {
  alignas(64) char strip[kSparseRows * 8 * 64];  // eight of the widest vectors from each row
  Real values[kSparseHeight][kSparseRows + 1];
  uint8_t rows[kSparseHeight][kSparseRows + 1];
  int counts[kSparseHeight];
};

template <class Real>
struct LayerKernels {
  int lanes;

  // out[slots[i]][lane] = in[lane * pitch + i] for i < count. The lanes from `used` on are zero.
  void (*to_lanes)(const Real* in, int64_t pitch, int used, const int64_t* slots, int64_t count,
                   Real* out);
  void (*from_lanes)(const Real* in, int64_t count, int used, int64_t pitch, Real* out);
  // out[f][k], for `filters` filters.
  void (*correlate)(const LaneConvolution& shape, const Real* input, const Real* grad,
                    int64_t filters, Real* out);

  // For one example, from `positions` rows of `features` values.
  void (*layer_norm)(const Real* grad, const Real* x, int64_t positions, int64_t features,
                     double eps, bool centred, Real* weight, Real* bias);
  // For one group of one example, from `channels` rows of `positions` values.
  void (*group_norm)(const Real* grad, const Real* x, int64_t channels, int64_t positions,
                     double eps, Real* weight, Real* bias);

  // Of x x^T, the square of kGramBlock from (row, column) on, and its mirror image. row >= column.
  void (*gram_block)(const Real* x, int64_t positions, int64_t features, int64_t row,
                     int64_t column, Real* out);

  double (*sum_of_squares)(const Real* x, int64_t count);
  // out[i][j] += the sum over rows r of factors[r] left[r][i] right[r][j], for j < width. A row
  // whose factor is zero is left out. `out` and `right` have the same pitch.
  void (*add_outer)(const Real* factors, const Real* left, int64_t height, const Real* right,
                    int64_t pitch, int64_t width, int64_t rows, Real* out);
  // The same for up to kSparseRows rows, kSparseHeight of whose `left_pitch` values in `left`
  // count. It skips those that are zero. Without `accumulate`, `out` is not read.
  void (*add_sparse_outer)(const Real* factors, const Real* left, int64_t left_pitch,
                           int64_t height, const Real* right, int64_t width, int64_t rows,
                           bool accumulate, SparseScratch<Real>& scratch, Real* out);
};

struct Layers {
  LayerKernels<float> f32;
  LayerKernels<double> f64;
};

}  // namespace lsops::cpu
