// Per-example weight gradients of a convolution, with one example in each lane. Every multiply-add
// is then vertical, so few channels, strides and groups waste no lanes.
#pragma once

#include "cpu/simd/vec.h"

namespace lsops::cpu::LSOPS_ISA {

// Asks for what follows in each example. They are too many streams for the CPU to see coming.
template <class Real>
LSOPS_INLINE void fetch_rows(const Real* first, int64_t pitch) {
  constexpr int64_t kAhead = 4 * kCacheLine;
  LSOPS_UNROLL for (int k = 0; k < kLanes<Real>; ++k)
      prefetch(uintptr_t(first + k * pitch) + kAhead);
}

template <class Real>
void to_lanes(const Real* in, int64_t pitch, int used, const int64_t* slots, int64_t count,
              Real* out) {
  constexpr int kWidth = kLanes<Real>;
  if (used == kWidth && count >= kWidth) {
    for (int64_t next = 0; next < count; next += kWidth) {
      const int64_t i = smaller(next, count - kWidth);  // the last square overlaps its neighbour
      Vec<Real> columns[kWidth];
      load_transposed(in + i, pitch, columns);
      fetch_rows(in + i, pitch);
      LSOPS_UNROLL for (int k = 0; k < kWidth; ++k) write(out + slots[i + k] * kWidth, columns[k]);
    }
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    for (int lane = 0; lane < kWidth; ++lane) {
      out[slots[i] * kWidth + lane] = lane < used ? in[lane * pitch + i] : 0;
    }
  }
}

template <class Real>
void from_lanes(const Real* in, int64_t count, int used, int64_t pitch, Real* out) {
  constexpr int kWidth = kLanes<Real>;
  if (used == kWidth && count >= kWidth) {
    for (int64_t next = 0; next < count; next += kWidth) {
      const int64_t i = smaller(next, count - kWidth);
      Vec<Real> columns[kWidth];
      LSOPS_UNROLL for (int k = 0; k < kWidth; ++k) columns[k] =
          read<Vec<Real>>(in + (i + k) * kWidth);
      fetch_rows(out + i, pitch);
      store_transposed(columns, pitch, out + i);
    }
    return;
  }
  for (int lane = 0; lane < used; ++lane) {
    for (int64_t i = 0; i < count; ++i) out[lane * pitch + i] = in[i * kWidth + lane];
  }
}

// Adds rows [first, last) to kFilters x kTaps sums, which stay in registers meanwhile.
template <class Real, int kFilters, int kTaps>
LSOPS_INLINE void correlate_tile(const LaneConvolution& shape, const Real* input, const Real* grad,
                                 int64_t tap, int64_t first, int64_t last, Real* out) {
  constexpr int kWidth = kLanes<Real>;
  const int64_t filter_pitch = shape.row_count * shape.row_length * kWidth;
  const int64_t step = shape.step * kWidth;
  Vec<Real> sums[kFilters][kTaps] = {};
  const Real* taps[kTaps];
  LSOPS_UNROLL for (int k = 0; k < kTaps; ++k) taps[k] =
      input + shape.taps[smaller(tap + k, shape.tap_count - 1)] * kWidth;
  grad += first * shape.row_length * kWidth;
  for (int64_t row = first; row < last; ++row) {
    int64_t at = shape.rows[row] * kWidth;
    for (const Real* end = grad + shape.row_length * kWidth; grad != end; grad += kWidth) {
      Vec<Real> grads[kFilters];
      LSOPS_UNROLL for (int f = 0; f < kFilters; ++f) grads[f] =
          read<Vec<Real>>(grad + f * filter_pitch);
      LSOPS_UNROLL for (int k = 0; k < kTaps; ++k) {
        const auto value = in_register(read<Vec<Real>>(taps[k] + at));
        LSOPS_UNROLL for (int f = 0; f < kFilters; ++f) sums[f][k] += grads[f] * value;
      }
      at += step;
    }
  }
  LSOPS_UNROLL for (int f = 0; f < kFilters; ++f) {
    LSOPS_UNROLL for (int k = 0; k < kTaps; ++k) {
      if (tap + k >= shape.tap_count) continue;
      Real* to = out + (f * shape.tap_count + tap + k) * kWidth;
      write(to, first == 0 ? sums[f][k] : read<Vec<Real>>(to) + sums[f][k]);
    }
  }
}

template <class Real, int kFilters, int kTaps>
__attribute__((noinline)) void correlate_filters(const LaneConvolution& shape, const Real* input,
                                                 const Real* grad, int64_t first, int64_t last,
                                                 Real* out) {
  for (int64_t tap = 0; tap < shape.tap_count; tap += kTaps) {
    correlate_tile<Real, kFilters, kTaps>(shape, input, grad, tap, first, last, out);
  }
}

template <class Real>
void correlate(const LaneConvolution& shape, const Real* input, const Real* grad, int64_t filters,
               Real* out) {
  // So many positions that three filters' gradients stay in the first-level cache for all taps.
  constexpr int64_t kPositions = 4096 / LSOPS_VECTOR_BYTES;
  const int64_t band = ceil_div(kPositions, shape.row_length);
  for (int64_t first = 0; first < shape.row_count; first += band) {
    const int64_t last = smaller(first + band, shape.row_count);
    for (int64_t f = 0; f < filters;) {
      const Real* from = grad + f * shape.row_count * shape.row_length * kLanes<Real>;
      Real* to = out + f * shape.tap_count * kLanes<Real>;
      const int64_t left = filters - f;
      if constexpr (LSOPS_VECTOR_BYTES == 64) {  // which comes with twice the registers
        if (left >= 6) {
          correlate_filters<Real, 6, 4>(shape, input, from, first, last, to);
          f += 6;
          continue;
        }
      }
      if (left == 1) {
        correlate_filters<Real, 1, 7>(shape, input, from, first, last, to);
        f += 1;
      } else if (left == 2 || left == 4) {
        correlate_filters<Real, 2, 5>(shape, input, from, first, last, to);
        f += 2;
      } else {
        correlate_filters<Real, 3, 4>(shape, input, from, first, last, to);
        f += 3;
      }
    }
  }
}

}  // namespace lsops::cpu::LSOPS_ISA
