// The noise of one run, as common/noise.h defines it. A run is exactly one ChaCha20 block, so a
// halo that draws a run again gets its owner's values.
#pragma once

#include <cstddef>

#include "common/noise.h"
#include "cuda/kernels.h"
#include "cuda/runtime.cuh"

namespace lsops::cuda {

template <bool kUnrolled>
struct Rotate {
  static constexpr int kUnroll = kUnrolled ? 10 : 1;  // of ChaCha20's ten double rounds

  template <int kBits>
  static LSOPS_INLINE uint32_t left(uint32_t word) {
    return word << kBits | word >> (32 - kBits);
  }
};

// A block's copy of a stream, at the first position that was reserved. The whole block makes one.
//
// Were the key read from global memory, a thread would wait for it with the same counter as for the
// loads that it started earlier, and so could not draw until those had landed. For the same reason
// the copy is volatile, which keeps each read beside its use.
class SharedStream {
 public:
  LSOPS_DEVICE_INLINE explicit SharedStream(const Source& source) {
    LSOPS_SHARED(Words, words);
    words_ = words;
    const auto* state = reinterpret_cast<const uint64_t*>(source.noise.stream);
    if (threadIdx.x <= kPosition) {
      words[threadIdx.x] = *(threadIdx.x < kPosition ? state + threadIdx.x : source.position);
    }
    __syncthreads();  // every thread reads the copy
  }

  LSOPS_DEVICE_INLINE uint64_t position() const { return words_[kPosition]; }

  // `id_bits` are set in the stream's id.
  template <bool kUnrolled>
  LSOPS_DEVICE_INLINE void keystream(uint64_t id_bits, uint64_t block,
                                     uint32_t (&result)[kBlockWords]) const {
    uint32_t key[8];
#pragma unroll
    for (int i = 0; i < kId; ++i) {
      const uint64_t pair = words_[i];
      key[2 * i] = uint32_t(pair);
      key[2 * i + 1] = uint32_t(pair >> 32);
    }
    chacha20<Rotate<kUnrolled>>(key, words_[kId] | id_bits, uint32_t(block), uint32_t(block >> 32),
                                result);
  }

 private:
  static constexpr int kId = offsetof(StreamState, id) / sizeof(uint64_t);
  static constexpr unsigned kPosition = offsetof(StreamState, position) / sizeof(uint64_t);
  using Words = uint64_t[kPosition + 1];

  const volatile uint64_t* words_;
};

// A normal pair: the radius sqrt(`square`), at the angle 2 pi `turns` 2^-64.
LSOPS_DEVICE_INLINE void add_pair(double square, uint64_t turns, double& x, double& y) {
  const double radius = sqrt(square);
  double sine, cosine;  // of the same angle taken in [-pi, pi), where it keeps one more bit
  turn(double(int64_t(turns)) * 0x1p-63, sine, cosine);
  x += radius * cosine;
  y += radius * sine;
}

// The same with 2^-32. The angle is a whole number of half turns, which give the sign, plus pi t
// with |t| <= 1/2, where these minimax polynomials err by less than 2e-7. The GPU's own fast sine
// errs by twice that, which the largest radii would carry past the noise's tolerance.
LSOPS_DEVICE_INLINE void add_pair(float square, uint32_t turns, float& x, float& y) {
  const uint32_t rest = turns << 1, sign = (turns ^ rest) & 0x80000000U;
  const float radius = __uint_as_float(__float_as_uint(quick_root(square)) ^ sign);
  const float t = float(int32_t(rest)) * 0x1p-32F, t2 = t * t;
  const auto series = [&](float c0, float c1, float c2, float c3, float c4) {
    return fma(fma(fma(fma(c4, t2, c3), t2, c2), t2, c1), t2, c0);
  };
  const float cosine = series(1, -4.93479538F, 4.05844736F, -1.33206213F, 0.220005676F);
  const float sine = t * series(3.14159274F, -5.16772223F, 2.55031133F, -0.599750817F, 0.08052575F);
  x = fma(radius, cosine, x);
  y = fma(radius, sine, y);
}

// Adds one draw to each element of `sum`.
template <Distribution kDistribution, class Real>
LSOPS_DEVICE_INLINE void add_draw(const SharedStream& stream, uint64_t block,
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

  constexpr Real kLastBit = kUnit * (1 << kSignBits);
  const auto whole = [&](int i) { return bits(i) >> kSignBits; };
  const auto centred = [&](int i) { return fma(Real(whole(i)), kLastBit, kLastBit / 2); };

  Bits least = ~Bits{};
#pragma unroll
  for (int i = 0; i < kRun<Real>; i += kStep) least = bits(i) < least ? bits(i) : least;
  Real uniform[kRun<Real> / kStep];
  if (!kDouble && least >> kSignBits < kRefineBelow) {
    uint32_t more[kBlockWords];
    stream.keystream<false>(kCompanionBit, block, more);
#pragma unroll
    for (int i = 0; i < kRun<Real>; i += kStep) {
      const Real refined = Real(whole(i)) + (Real(more[i]) + Real(0.5)) * kUnit;
      uniform[i / kStep] = whole(i) < kRefineBelow ? refined * kLastBit : centred(i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kRun<Real>; i += kStep) uniform[i / kStep] = centred(i);
  }

#pragma unroll
  for (int i = 0; i < kRun<Real>; i += kStep) {
    const Real logarithm = log(uniform[i / kStep]);
    if constexpr (kNormal) {
      add_pair(-2 * logarithm, bits(i + 1), sum[i], sum[i + 1]);
    } else {
      sum[i] += bits(i) & 1 ? logarithm : -logarithm;
    }
  }
}

// The sum of the draws for run `run` of `ring`, not yet scaled. `sum` starts at zero. The earlier
// draws of a lag go through the same loop, since a second copy of ChaCha20 would double the code.
template <bool kUnrolled, class Real>
LSOPS_DEVICE_INLINE void draw_run(const Noise& noise, const SharedStream& stream, const Ring& ring,
                                  uint64_t run, Real (&sum)[kRun<Real>]) {
  const auto stride = uint64_t(noise_blocks(ring.size, kTypeOf<Real>));
  uint64_t block = stream.position() + ring.first_block + run - noise.lag;
#pragma unroll 1
  for (int left = noise.draws * (noise.lag != 0 ? 2 : 1);; block += stride) {
    uint32_t words[kBlockWords];
    stream.keystream<kUnrolled>(0, block, words);
    if (noise.distribution == Distribution::normal) {
      add_draw<Distribution::normal>(stream, block, words, sum);
    } else {
      add_draw<Distribution::laplace>(stream, block, words, sum);
    }
    if (--left == 0) return;
    if (left == noise.draws) {
      block += noise.lag - uint64_t(left) * stride;
#pragma unroll
      for (int i = 0; i < kRun<Real>; ++i) sum[i] = -sum[i];
    }
  }
}

}  // namespace lsops::cuda
