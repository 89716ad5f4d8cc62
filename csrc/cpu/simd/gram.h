// Inner products between the rows of one example's factor.
#pragma once

#include "cpu/simd/vec.h"

namespace lsops::cpu::LSOPS_ISA {

// Twelve sums and their operands fill the sixteen registers of AVX2.
constexpr int kGramHeight = 3;
constexpr int kGramWidth = 4;

template <class Real>
LSOPS_INLINE void gram_tile(const Real* const* rows, const Real* const* columns, int64_t count,
                            Real (&out)[kGramHeight][kGramWidth]) {
  using V = Vec<Real>;
  V sums[kGramHeight][kGramWidth] = {};
  int64_t k = 0;
  for (; k + kLanes<Real> <= count; k += kLanes<Real>) {
    V held[kGramHeight];
    LSOPS_UNROLL for (int i = 0; i < kGramHeight; ++i) held[i] = in_register(read<V>(rows[i] + k));
    LSOPS_UNROLL for (int j = 0; j < kGramWidth; ++j) {
      const V value = in_register(read<V>(columns[j] + k));
      LSOPS_UNROLL for (int i = 0; i < kGramHeight; ++i) sums[i][j] += held[i] * value;
    }
  }
  LSOPS_UNROLL for (int i = 0; i < kGramHeight; ++i) {
    LSOPS_UNROLL for (int j = 0; j < kGramWidth; ++j) out[i][j] = sum_lanes(sums[i][j]);
  }
  for (; k < count; ++k) {
    for (int i = 0; i < kGramHeight; ++i) {
      for (int j = 0; j < kGramWidth; ++j) out[i][j] += rows[i][k] * columns[j][k];
    }
  }
}

template <class Real>
void gram_block(const Real* x, int64_t positions, int64_t features, int64_t row, int64_t column,
                Real* out) {
  constexpr int64_t kStretch = 3072 / sizeof(Real);  // a tile's columns stay in the first cache
  const int64_t row_end = smaller(row + kGramBlock, positions);
  const int64_t column_end = smaller(column + kGramBlock, positions);
  for (int64_t first = 0; first < features; first += kStretch) {
    const auto line = [&](int64_t i) { return x + smaller(i, positions - 1) * features + first; };
    for (int64_t j = column; j < column_end; j += kGramWidth) {
      const Real* const columns[kGramWidth] = {line(j), line(j + 1), line(j + 2), line(j + 3)};
      for (int64_t i = row < j ? j : row; i < row_end; i += kGramHeight) {
        const Real* const rows[kGramHeight] = {line(i), line(i + 1), line(i + 2)};
        Real tile[kGramHeight][kGramWidth];
        gram_tile(rows, columns, smaller(kStretch, features - first), tile);
        for (int64_t a = i; a < smaller(i + kGramHeight, row_end); ++a) {
          for (int64_t b = j; b < smaller(j + kGramWidth, smaller(a + 1, column_end)); ++b) {
            Real& entry = out[a * positions + b];
            entry = (first == 0 ? 0 : entry) + tile[a - i][b - j];
          }
        }
      }
    }
  }
  for (int64_t b = column; b < column_end; ++b) {
    for (int64_t a = row < b ? b : row; a < row_end; ++a) {
      out[b * positions + a] = out[a * positions + b];
    }
  }
}

}  // namespace lsops::cpu::LSOPS_ISA
