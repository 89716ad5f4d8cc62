// Sums over the elements of an example.
#pragma once

#include "cpu/simd/vec.h"

namespace lsops::cpu::LSOPS_ISA {

// The sum of term(at) over `count` places, where at(pointer) reads a vector or a value there.
// Short runs are added in Real and their sums in double, so the error does not grow with `count`.
template <class Real, class Term>
LSOPS_INLINE double sum_of(int64_t count, const Term& term) {
  constexpr int64_t kWidth = kLanes<Real>;
  constexpr int kChains = 4;
  constexpr int64_t kRun = kWidth * kChains * 32;
  const auto vector_at = [&](int64_t i) {
    return term([i](const Real* from) { return read<Vec<Real>>(from + i); });
  };
  double total = 0;
  int64_t i = 0;
  while (i + kWidth <= count) {
    const int64_t end = smaller(i + kRun, count);
    Vec<Real> sums[kChains] = {};
    for (; i + kChains * kWidth <= end; i += kChains * kWidth) {
      LSOPS_UNROLL for (int k = 0; k < kChains; ++k) sums[k] += vector_at(i + k * kWidth);
    }
    for (; i + kWidth <= end; i += kWidth) sums[0] += vector_at(i);
    total += sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  for (; i < count; ++i) total += term([i](const Real* from) { return from[i]; });
  return total;
}

template <class Real>
double sum_of_squares(const Real* x, int64_t count) {
  return sum_of<Real>(count, [&](auto at) { return at(x) * at(x); });
}

}  // namespace lsops::cpu::LSOPS_ISA
