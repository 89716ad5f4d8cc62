// The Gaussian and Laplace draws that common/noise.h defines.
#include "cpu/simd/noise.h"

#include "cpu/simd/chacha.h"
#include "cpu/simd/fetch.h"
#include "cpu/simd/functions.h"

namespace lsops::cpu::LSOPS_ISA {

// The draws of one batch of keystream.
template <class Real>
class Draws {
 public:
  static constexpr int64_t kCount = kBatchBytes / sizeof(Real);

  void fill(const RingNoise& noise, uint64_t block, const Prefetch& ahead) {
    // A little in each of the first 16 rounds: asked for at once, the lines would stall the CPU.
    Fetcher<Real> fetcher(ahead);
    keystream_batch(noise.stream, noise.stream.id, block, words_,
                    [&](int round) LSOPS_INLINE_LAMBDA {
                      if (round < 16) fetcher.advance(kCount / 8);
                    });
    if (!transform<false>(noise.distribution)) return;
    if constexpr (F::kSingle) {
      keystream_batch(noise.stream, noise.stream.id | kCompanionBit, block, companions_);
      transform<true>(noise.distribution);
    }
  }

  void add(const Draws& other) {
    for (int i = 0; i < kBlockWords; ++i) values_[i] += other.values_[i];
  }

  void subtract(const Draws& other) {
    for (int i = 0; i < kBlockWords; ++i) values_[i] -= other.values_[i];
  }

  const Real* values() const { return reinterpret_cast<const Real*>(values_); }

 private:
  using F = Functions<Real>;
  using V = Vec<Real>;
  using W = typename F::W;

  // Returns whether some word is small enough to need its companion.
  template <bool kRefine>
  bool transform(Distribution distribution) {
    W least = ~W{};
    const auto uniform = [&](W word, [[maybe_unused]] W companion) LSOPS_INLINE_LAMBDA {
      if constexpr (F::kSingle) least = word < least ? word : least;
      if constexpr (kRefine) {
        return F::unit(word, word < kRefineBelow ? F::unit(companion, 0.5F) : splat(0.5F));
      } else {
        return F::unit(word, Real(0.5));
      }
    };
    const W* companions = kRefine ? companions_ : words_;
    if (distribution == Distribution::normal) {
      // One short loop after another: a single long one would outrun the CPU's look-ahead.
      V radii[kBlockWords / 2];
      for (int i = 0; i < kBlockWords; i += 2) {
        const V u = uniform(shuffle<Deinterleave<Real, 0>>(words_[i], words_[i + 1]),
                            shuffle<Deinterleave<Real, 0>>(companions[i], companions[i + 1]));
        radii[i / 2] = square_root(2 * F::minus_log(u));
      }
      for (int i = 0; i < kBlockWords; i += 2) {
        const V radius = radii[i / 2];
        V cos;
        V sin;
        F::cos_sin(shuffle<Deinterleave<Real, 1>>(words_[i], words_[i + 1]), cos, sin);
        values_[i] = shuffle<Interleave<Real, 0>>(radius * cos, radius * sin);
        values_[i + 1] = shuffle<Interleave<Real, 1>>(radius * cos, radius * sin);
      }
    } else {
      for (int i = 0; i < kBlockWords; ++i) {
        const V magnitude = F::minus_log(2 * uniform(words_[i] >> 1, companions[i]));
        values_[i] = cast_bits<V>(cast_bits<W>(magnitude) ^ words_[i] << (F::kBits - 1));
      }
    }
    return F::kSingle && sum_lanes(least < kRefineBelow) != 0;
  }

  W words_[kBlockWords], companions_[kBlockWords];
  V values_[kBlockWords];
};

template <class Real>
void add_noise(const RingNoise& noise, int64_t first, int64_t count, const Real* in, Real* out,
               const Prefetch& given) {
  Prefetch ahead = given;
  using Format = Native<Real>;
  constexpr int64_t kPerBlock = kBlockBytes / sizeof(Real);
  const Real scale = Real(noise.scale / __builtin_sqrt(noise.draws));
  Draws<Real> draws;
  Draws<Real> more;
  for (int64_t done = 0; done < count;) {
    const uint64_t block = noise.stream.position + uint64_t((first + done) / kPerBlock);
    draws.fill(noise, block, ahead);
    ahead.skip(Draws<Real>::kCount);
    for (int draw = 1; draw < noise.draws; ++draw) {
      more.fill(noise, block + draw * noise.blocks_per_draw, {});
      draws.add(more);
    }
    for (int draw = 0; draw < noise.draws && noise.lag != 0; ++draw) {
      more.fill(noise, block - noise.lag + draw * noise.blocks_per_draw, {});
      draws.subtract(more);
    }
    const int64_t skipped = (first + done) % kPerBlock;
    const int64_t part = smaller(count - done, Draws<Real>::kCount - skipped);
    each_vector<Real>(part, [&](int64_t i, int n) LSOPS_INLINE_LAMBDA {
      const Vec<Real> base = in != nullptr ? get<Format>(in, done + i, n) : Vec<Real>{};
      put<Format>(out, done + i, base + scale * get<Format>(draws.values(), skipped + i, n), n);
    });
    done += part;
  }
}

template void add_noise(const RingNoise&, int64_t, int64_t, const float*, float*, const Prefetch&);
template void add_noise(const RingNoise&, int64_t, int64_t, const double*, double*,
                        const Prefetch&);

void keystream(const StreamState& stream, void* out, int64_t bytes) {
  Words batch[kBlockWords];
  for (int64_t done = 0; done < bytes; done += kBatchBytes) {
    keystream_batch(stream, stream.id, stream.position + uint64_t(done / kBlockBytes), batch);
    __builtin_memcpy(static_cast<char*>(out) + done, batch,
                     size_t(smaller(kBatchBytes, bytes - done)));
  }
}

}  // namespace lsops::cpu::LSOPS_ISA
