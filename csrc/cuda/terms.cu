// A layer norm's per-example gradients take two launches: each position's moments, and then sums
// down narrow columns, so that a few long examples still fill the GPU. Every sum has a fixed order.
#include "cuda/device_guard.cuh"
#include "cuda/memory.cuh"
#include "cuda/terms.h"

namespace lsops::cuda {
namespace {

constexpr int kInFlight = 4;  // packs a thread
constexpr int kColumns = 8;   // packs, which are 128 bytes of float32
constexpr int kSlices = kThreads / kColumns;

template <class Real>
struct Moments {
  Real mean;
  Real gain;  // the reciprocal of the standard deviation
};

// Over a row, by one warp.
template <class Real, class Term>
LSOPS_DEVICE_INLINE Real mean_of(const LayerNormWork& work, int64_t row, Term term) {
  constexpr int kRow = kLanes * kPack<Real>;
  Real total = 0;
  for (int64_t at = threadIdx.x % kLanes * kPack<Real>; at < work.features;
       at += kInFlight * kRow) {
    const int left = clamp_count(work.features - at, kInFlight * kRow);
    Real values[kInFlight * kPack<Real>];
    packs_at<kPack<Real>>([&](int j) {
      return Place{row * work.features + at + j * kRow, clamp_count(left - j * kRow, kPack<Real>)};
    }).load(work.x, work.x_dtype, values);
#pragma unroll
    for (int i = 0; i < kInFlight * kPack<Real>; ++i) {
      if (i / kPack<Real> * kRow + i % kPack<Real> < left) total += term(values[i]);
    }
  }
  return warp_sum(total) / Real(work.features);
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 4)
    moments_kernel(const LayerNormWork work, Moments<Real>* moments) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / kLanes;
  if (row >= work.examples * work.positions) return;  // the whole warp
  const Real mean = work.centred ? mean_of<Real>(work, row, [](Real x) { return x; }) : 0;
  const Real variance = mean_of<Real>(work, row, [&](Real x) { return (x - mean) * (x - mean); });
  if (threadIdx.x % kLanes == 0) moments[row] = {mean, 1 / sqrt(variance + Real(work.eps))};
}

template <class Real>
using Totals = Real[2 * kPack<Real>][kThreads];

template <class Real>
__global__ void __launch_bounds__(kThreads, 2)
    columns_kernel(const LayerNormWork work, const Moments<Real>* moments, uint32_t strips) {
  LSOPS_SHARED(Totals<Real>, totals);
  constexpr int kWidth = kPack<Real>;
  const int slice = int(threadIdx.x) / kColumns, column = int(threadIdx.x) % kColumns;
  const int64_t example = blockIdx.x / strips;
  const int64_t at = (int64_t{blockIdx.x % strips} * kColumns + column) * kWidth;
  const int count = clamp_count(work.features - at, kWidth);

  Real weight[kWidth] = {}, bias[kWidth] = {};
  for (int64_t first = slice; first < work.positions && count > 0; first += kInFlight * kSlices) {
    const int left = clamp_count(work.positions - first, kInFlight * kSlices);
    const int64_t row = example * work.positions + first;
    const auto where = packs_at<kWidth>([&](int j) {
      return Place{(row + j * kSlices) * work.features + at, j * kSlices < left ? count : 0};
    });
    Moments<Real> own[kInFlight] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (j * kSlices < left) own[j] = moments[row + j * kSlices];
    }
    Real grad[kInFlight * kWidth], x[kInFlight * kWidth];
    where.load(work.grad, work.grad_dtype, grad);
    where.load(work.x, work.x_dtype, x);
#pragma unroll
    for (int i = 0; i < kInFlight * kWidth; ++i) {
      const Real normalized = (x[i] - own[i / kWidth].mean) * own[i / kWidth].gain;
      weight[i % kWidth] = fma(normalized, grad[i], weight[i % kWidth]);
      bias[i % kWidth] += grad[i];
    }
  }

#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    totals[i][threadIdx.x] = weight[i];
    totals[kWidth + i][threadIdx.x] = bias[i];
  }
  __syncthreads();  // slice 0 adds up the others
  if (slice != 0) return;
  for (int other = column + kColumns; other < kThreads; other += kColumns) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      weight[i] += totals[i][other];
      bias[i] += totals[kWidth + i][other];
    }
  }
  const auto where =
      packs_at<kWidth>([&](int) { return Place{example * work.features + at, count}; });
  where.store(work.weight, kTypeOf<Real>, weight);
  where.store(work.bias, kTypeOf<Real>, bias);
}

// A block takes a tile of one example.
__global__ void __launch_bounds__(kThreads, 4) split_kernel(const SplitWork work, uint32_t tiles) {
  constexpr int kWidth = kPack<float>;
  const uint32_t example = blockIdx.x / tiles;
  const int64_t at = int64_t{blockIdx.x % tiles} * kTile<float> + threadIdx.x * kWidth;
  const int left = clamp_count(work.size - at, kTile<float>);
  const auto where = packs_at<kWidth>([&](int j) {
    const int offset = j * kThreads * kWidth;
    return Place{example * work.size + at + offset, clamp_count(left - offset, kWidth)};
  });
  const float scale = work.scales[example % uint32_t(work.scale_count)];
  Run<float> high, excess;
  where.load(work.x, DType::bfloat16, excess);
#pragma unroll
  for (int i = 0; i < kRun<float>; ++i) {
    const float x = scale == 0 ? 0 : excess[i];  // 0 * NaN is NaN
    high[i] = widen(narrow<uint16_t>(x * scale, DType::bfloat16), DType::bfloat16);
    excess[i] = fma(-x, scale, high[i]);
  }
  where.store(work.high, DType::bfloat16, high);
  where.store(work.excess, DType::bfloat16, excess);
}

}  // namespace

void layer_norm_samples(const LayerNormWork& work, const Context& context) {
  const DeviceGuard guard(context.device);
  with_math_type(work.x_dtype, [&](auto zero) {
    using Real = decltype(zero);
    const int64_t rows = work.examples * work.positions;
    const uint32_t strips = grid_size(ceil_div(work.features, kColumns * kPack<Real>));
    auto* moments = allocate<Moments<Real>>(context, rows);
    launch(moments_kernel<Real>, ceil_div(rows, kWarps), context, work, moments);
    launch(columns_kernel<Real>, work.examples * strips, context, work, moments, strips);
  });
}

void split_scaled(const SplitWork& work, const Context& context) {
  const DeviceGuard guard(context.device);
  const uint32_t tiles = grid_size(ceil_div(work.size, kTile<float>));
  launch(split_kernel, work.examples * tiles, context, work, tiles);
}

}  // namespace lsops::cuda
