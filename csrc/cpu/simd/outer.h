// Weighted sums over examples of their outer products.
#pragma once

#include "cpu/simd/vec.h"

namespace lsops::cpu::LSOPS_ISA {

// kHeight rows of `out`, kVectors vectors wide, stay in registers while the rows go by.
template <class Real, class V, int kHeight, int kVectors>
LSOPS_INLINE void add_outer_tile(const Real* scaled, const Real* const* rights, int count,
                                 int64_t column, int64_t pitch, Real* out) {
  // NOLINTNEXTLINE(bugprone-sizeof-expression): V is Real itself for the last few columns
  constexpr int64_t kWidth = sizeof(V) / sizeof(Real);
  V sums[kHeight][kVectors] = {};
  for (int row = 0; row < count; ++row) {
    V values[kVectors];
    LSOPS_UNROLL for (int k = 0; k < kVectors; ++k) values[k] =
        read<V>(rights[row] + column + k * kWidth);
    LSOPS_UNROLL for (int i = 0; i < kHeight; ++i) {
      LSOPS_UNROLL for (int k = 0; k < kVectors; ++k) sums[i][k] +=
          scaled[row * kHeight + i] * values[k];
    }
  }
  LSOPS_UNROLL for (int i = 0; i < kHeight; ++i) {
    LSOPS_UNROLL for (int k = 0; k < kVectors; ++k) {
      Real* to = out + i * pitch + column + k * kWidth;
      write(to, read<V>(to) + sums[i][k]);
    }
  }
}

constexpr int kOuterRows = 16;

template <class Real, int kHeight, int kVectors>
__attribute__((noinline)) void add_outer_band(const Real* factors, const Real* left, int64_t height,
                                              const Real* right, int64_t pitch, int64_t width,
                                              int64_t rows, Real* out) {
  Real scaled[kOuterRows * kHeight];
  const Real* rights[kOuterRows];
  int count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (factors[row] == 0) continue;
    for (int i = 0; i < kHeight; ++i) {
      scaled[count * kHeight + i] = factors[row] * (left == nullptr ? 1 : left[row * height + i]);
    }
    rights[count++] = right + row * pitch;
  }
  int64_t j = 0;
  for (; j + kVectors * kLanes<Real> <= width; j += kVectors * kLanes<Real>) {
    add_outer_tile<Real, Vec<Real>, kHeight, kVectors>(scaled, rights, count, j, pitch, out);
  }
  for (; j + kLanes<Real> <= width; j += kLanes<Real>) {
    add_outer_tile<Real, Vec<Real>, kHeight, 1>(scaled, rights, count, j, pitch, out);
  }
  for (; j < width; ++j)
    add_outer_tile<Real, Real, kHeight, 1>(scaled, rights, count, j, pitch, out);
}

template <class Real>
void add_outer(const Real* factors, const Real* left, int64_t height, const Real* right,
               int64_t pitch, int64_t width, int64_t rows, Real* out) {
  for (int64_t row = 0; row < rows; row += kOuterRows) {
    for (int64_t i = 0; i < height;) {
      const int64_t tall = height - i >= 5 ? 5 : height - i >= 2 ? 2 : 1;
      const auto band = tall == 5   ? add_outer_band<Real, 5, 2>
                        : tall == 2 ? add_outer_band<Real, 2, 4>
                                    : add_outer_band<Real, 1, 8>;
      band(factors + row, left == nullptr ? nullptr : left + row * height + i, height,
           right + row * pitch, pitch, width, smaller(kOuterRows, rows - row), out + i * pitch);
      i += tall;
    }
  }
}

// A strip of `right` is copied to where it fits the first-level cache, whatever its pitch.
template <class Real, class V, int kVectors>
LSOPS_INLINE void add_sparse_strip(int64_t height, const Real* right, int64_t width, int64_t rows,
                                   bool accumulate, SparseScratch<Real>& scratch, Real* out) {
  constexpr int64_t kBytes = sizeof(V) * kVectors;
  for (int64_t row = 0; row < rows; ++row) {
    __builtin_memcpy(scratch.strip + row * kBytes, right + row * width, kBytes);
  }
  for (int64_t i = 0; i < height; ++i, out += width) {
    V sums[kVectors] = {};
    for (int64_t line = 0; line < kBytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<char*>(out) + line, 1);
    }
    for (int entry = 0; entry < scratch.counts[i]; ++entry) {
      const char* from = scratch.strip + scratch.rows[i][entry] * kBytes;
      const Real value = scratch.values[i][entry];
      LSOPS_UNROLL for (int k = 0; k < kVectors; ++k) sums[k] +=
          value * read<V>(from + k * sizeof(V));
    }
    LSOPS_UNROLL for (int k = 0; k < kVectors; ++k) {
      char* to = reinterpret_cast<char*>(out) + k * sizeof(V);
      write(to, accumulate ? read<V>(to) + sums[k] : sums[k]);
    }
  }
}

template <class Real>
void add_sparse_outer(const Real* factors, const Real* left, int64_t left_pitch, int64_t height,
                      const Real* right, int64_t width, int64_t rows, bool accumulate,
                      SparseScratch<Real>& scratch, Real* out) {
  for (int64_t i = 0; i < height; ++i) scratch.counts[i] = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (factors[row] == 0) continue;
    for (int64_t i = 0; i < height; ++i) {
      const Real value = factors[row] * left[row * left_pitch + i];
      const int count = scratch.counts[i];
      scratch.values[i][count] = value;
      scratch.rows[i][count] = uint8_t(row);
      scratch.counts[i] = count + int(value != 0);
    }
  }
  constexpr int64_t kWidth = kLanes<Real>;
  int64_t j = 0;
  for (; j + 8 * kWidth <= width; j += 8 * kWidth) {
    add_sparse_strip<Real, Vec<Real>, 8>(height, right + j, width, rows, accumulate, scratch,
                                         out + j);
  }
  for (; j + 2 * kWidth <= width; j += 2 * kWidth) {
    add_sparse_strip<Real, Vec<Real>, 2>(height, right + j, width, rows, accumulate, scratch,
                                         out + j);
  }
  for (; j < width; ++j) {
    add_sparse_strip<Real, Real, 1>(height, right + j, width, rows, accumulate, scratch, out + j);
  }
}

}  // namespace lsops::cpu::LSOPS_ISA
