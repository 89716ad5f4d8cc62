// Adds one example's chunk from the cache while the next one's comes from memory to be measured.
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

template <class Real, class Format, Norm kNorm>
double add_and_measure_as(const ExamplePair& pair, Real factor, Real* sum) {
  constexpr int64_t kWidth = kLanes<Real>;
  constexpr int64_t kItem = sizeof(typename Format::Item);
  constexpr int kChains = 4;
  const void* added = pair.added;
  const void* measured = pair.measured;
  const int64_t count = pair.count;
  // The CPU's own prefetcher stops at every page.
  const uintptr_t ahead = (measured != nullptr ? uintptr_t(measured) : uintptr_t(added)) + 1024;
  Vec<Real> totals[kChains]{};
  const auto visit = [&](int64_t i, int n, Vec<Real>& total) LSOPS_INLINE_LAMBDA {
    if (measured != nullptr) total += measure<kNorm>(get<Format>(measured, i, n));
    if (added == nullptr) return;
    put<Native<Real>>(sum, i, get<Native<Real>>(sum, i, n) + factor * get<Format>(added, i, n), n);
  };
  const int64_t whole = count - count % (kChains * kWidth);
  for (int64_t i = 0; i < whole; i += kChains * kWidth) {
    LSOPS_UNROLL for (int64_t byte = 0; byte < kChains * kWidth * kItem; byte += kCacheLine) {
      prefetch(ahead + uintptr_t(i * kItem + byte));
    }
    LSOPS_UNROLL for (int k = 0; k < kChains; ++k) visit(i + k * kWidth, kWidth, totals[k]);
  }
  each_vector<Real>(count - whole,
                    [&](int64_t i, int n) LSOPS_INLINE_LAMBDA { visit(whole + i, n, totals[0]); });
  double total = sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));

  if (sizeof(Real) == 4 && __builtin_isinf(total)) {  // perhaps only too large for float32
    total = 0;
    for (int64_t i = 0; i < count; ++i)
      total += measure<kNorm>(double(get<Format>(measured, i, 1)[0]));
  }
  return total;
}

template <class Real>
double add_and_measure(const ExamplePair& pair, Real factor, Norm norm, Real* sum) {
  return with_format<Real>(pair.dtype, [&](auto format) {
    using Format = decltype(format);
    return norm == Norm::l2 ? add_and_measure_as<Real, Format, Norm::l2>(pair, factor, sum)
                            : add_and_measure_as<Real, Format, Norm::l1>(pair, factor, sum);
  });
}

}  // namespace lsops::cpu::LSOPS_ISA
