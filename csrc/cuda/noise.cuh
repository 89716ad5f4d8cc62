// The noise of one run, as common/noise.h defines it. A run is exactly one ChaCha20 block, so a
// halo that draws a run again gets its owner's values.
#pragma once

#include "common/noise.h"
#include "cuda/kernels.h"
#include "cuda/runtime.cuh"

namespace lsops::cuda {

struct Rotate {
  template <int kBits>
  static LSOPS_INLINE uint32_t left(uint32_t word) {
    return word << kBits | word >> (32 - kBits);
  }
};

LSOPS_DEVICE_INLINE void keystream(const StreamState& stream, uint64_t id, uint64_t block,
                                   uint32_t (&words)[kBlockWords]) {
  chacha20<Rotate>(stream.key, id, uint32_t(block), uint32_t(block >> 32), words);
}

// Adds one draw to each element of `sum`.
template <Distribution kDistribution, class Real>
LSOPS_DEVICE_INLINE void add_draw(const StreamState& stream, uint64_t block,
                                  const uint32_t (&words)[kBlockWords], Real (&sum)[kRun<Real>]) {
  constexpr bool kDouble = std::is_same_v<Real, double>;
  constexpr bool kNormal = kDistribution == Distribution::normal;
  using Bits = std::conditional_t<kDouble, uint64_t, uint32_t>;
  constexpr int kStep = kNormal ? 2 : 1;      // elements per logarithm
  constexpr int kSignBits = kNormal ? 0 : 1;  // which the logarithm doesn't see
  constexpr Real kUnit = kDouble ? 0x1p-64 : 0x1p-32;
  const auto bits = [&](int i) -> Bits {
    if constexpr (kDouble) {
      return words[2 * i] | uint64_t{words[2 * i + 1]} << 32;
    } else {
      return words[i];
    }
  };

  Real uniform[kRun<Real> / kStep];  // in units of the last bit
  [[maybe_unused]] bool refine = false;
#pragma unroll
  for (int i = 0; i < kRun<Real>; i += kStep) {
    uniform[i / kStep] = Real(bits(i) >> kSignBits) + Real(0.5);
    refine |= bits(i) >> kSignBits < kRefineBelow;
  }
  if constexpr (!kDouble) {
    if (refine) {
      uint32_t more[kBlockWords];
      keystream(stream, stream.id | kCompanionBit, block, more);
#pragma unroll
      for (int i = 0; i < kRun<Real>; i += kStep) {
        const Bits whole = bits(i) >> kSignBits;
        if (whole < kRefineBelow) uniform[i / kStep] = Real(whole) + (Real(more[i]) + 0.5F) * kUnit;
      }
    }
  }

#pragma unroll
  for (int i = 0; i < kRun<Real>; i += kStep) {
    const Real logarithm = log(uniform[i / kStep] * (kUnit * (1 << kSignBits)));
    if constexpr (kNormal) {
      const Real radius = sqrt(-2 * logarithm);
      Real sine, cosine;  // of the same angle taken in [-pi, pi), where it keeps one more bit
      turn(Real(std::make_signed_t<Bits>(bits(i + 1))) * (2 * kUnit), sine, cosine);
      sum[i] += radius * cosine;
      sum[i + 1] += radius * sine;
    } else {
      sum[i] += bits(i) & 1 ? logarithm : -logarithm;
    }
  }
}

// The sum of the draws for run `run` of `ring`, not yet scaled.
template <class Real>
LSOPS_DEVICE_INLINE void draw_run(const Source& source, const Ring& ring, int64_t run,
                                  Real (&sum)[kRun<Real>]) {
  const StreamState& stream = *source.noise.stream;
  uint64_t block = *source.position + ring.first_block + uint64_t(run);
#pragma unroll 1
  for (int draw = 0; draw < source.noise.draws; ++draw) {
    uint32_t words[kBlockWords];
    keystream(stream, stream.id, block, words);
    if (source.noise.distribution == Distribution::normal) {
      add_draw<Distribution::normal>(stream, block, words, sum);
    } else {
      add_draw<Distribution::laplace>(stream, block, words, sum);
    }
    block += uint64_t(noise_blocks(ring.size, kTypeOf<Real>));
  }
}

}  // namespace lsops::cuda
