// Adds some examples' chunks from the cache while the next ones' come from memory to be measured.
#pragma once

#include "cpu/simd/formats.h"

namespace lsops::cpu::LSOPS_ISA {

template <Norm kNorm, class Value>
LSOPS_INLINE Value measure(Value x) {
  if constexpr (kNorm == Norm::l2) {
    return x * x;
  } else {
    return x < 0 ? -x : x;
  }
}

template <class Format, Norm kNorm>
double measure_in_float64(const void* data, int64_t count) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += measure<kNorm>(double(get<Format>(data, i, 1)[0]));
  return total;
}

template <class Real, class Format, Norm kNorm>
void add_and_measure_as(const ExampleChunks& given, Real* sum, double* measures) {
  using V = Vec<Real>;
  constexpr int64_t kWidth = kLanes<Real>;
  constexpr int64_t kItem = sizeof(typename Format::Item);
  constexpr int64_t kAhead = 512;      // bytes; the CPU's own prefetcher stops at every page
  const ExampleChunks chunks = given;  // a copy, which no store to `sum` can change
  V factors[kAbreast];
  LSOPS_UNROLL for (int k = 0; k < kAbreast; ++k) factors[k] = splat(Real(chunks.factor[k]));
  V even[kAbreast]{};
  V odd[kAbreast]{};

  const auto visit = [&](int64_t i, int n, V* totals) LSOPS_INLINE_LAMBDA {
    V clipped = factors[0] * get<Format>(chunks.added[0], i, n);
    LSOPS_UNROLL for (int k = 0; k < kAbreast; ++k) {
      totals[k] += measure<kNorm>(get<Format>(chunks.measured[k], i, n));
      if (k > 0) clipped += factors[k] * get<Format>(chunks.added[k], i, n);
    }
    put<Native<Real>>(sum, i, get<Native<Real>>(sum, i, n) + clipped, n);
  };
  const int64_t whole = chunks.count - chunks.count % (2 * kWidth);
  for (int64_t i = 0; i < whole; i += 2 * kWidth) {
    LSOPS_UNROLL for (int k = 0; k < kAbreast; ++k) {
      prefetch(uintptr_t(chunks.measured[k]) + i * kItem + kAhead);
      if (chunks.crowded) prefetch_once(uintptr_t(chunks.added[k]) + i * kItem + kAhead / 2);
    }
    visit(i, kWidth, even);
    visit(i + kWidth, kWidth, odd);
  }
  each_vector<Real>(chunks.count - whole,
                    [&](int64_t i, int n) LSOPS_INLINE_LAMBDA { visit(whole + i, n, even); });

  LSOPS_UNROLL for (int k = 0; k < kAbreast; ++k) measures[k] = sum_lanes(even[k] + odd[k]);
  for (int k = 0; sizeof(Real) == 4 && k < kAbreast; ++k) {
    if (!__builtin_isinf(measures[k])) continue;
    measures[k] = measure_in_float64<Format, kNorm>(given.measured[k], given.count);
  }
}

template <class Real>
void add_and_measure(const ExampleChunks& chunks, Norm norm, Real* sum, double* measures) {
  with_format<Real>(chunks.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto kernel = norm == Norm::l2 ? add_and_measure_as<Real, Format, Norm::l2>
                                         : add_and_measure_as<Real, Format, Norm::l1>;
    kernel(chunks, sum, measures);
  });
}

}  // namespace lsops::cpu::LSOPS_ISA
