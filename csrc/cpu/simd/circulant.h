// y[i] = sum over j of response[i - j] x[j], for short lines.
#pragma once

#include "cpu/simd/vec.h"

namespace lsops::cpu::LSOPS_ISA {

// A line takes kVectors vectors. What it writes past its end, the next line overwrites.
template <class Real, int kVectors = 1>
void circulant(const Real* response, Panel<const Real> in, int64_t count, int64_t width,
               Real* out) {
  using V = Vec<Real>;
  constexpr int64_t kWidth = kLanes<Real>;
  if constexpr (kVectors * kWidth < kShortLine) {
    if (count > kVectors * kWidth) {
      circulant<Real, kVectors + 1>(response, in, count, width, out);
      return;
    }
  }
  for (int64_t line = 0; line < width; ++line) {
    const Real* x = in.data + line * in.pitch;
    V y[kVectors]{};
    for (int64_t j = 0; j < count; ++j) {
      LSOPS_UNROLL for (int k = 0; k < kVectors; ++k) {
        y[k] += x[j] * read<V>(response + count - j + k * kWidth);
      }
    }
    LSOPS_UNROLL for (int k = 0; k < kVectors; ++k) write(out + line * count + k * kWidth, y[k]);
  }
}

}  // namespace lsops::cpu::LSOPS_ISA
