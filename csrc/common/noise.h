// What a stream's noise is, on every device.
//
// Bits: ChaCha20 with a 64-bit block counter (words 12, 13) and the stream id (words 14, 15).
// A float32 draw takes one word and a float64 draw two, the low one first. Element i of a ring
// takes its bits from block
//   position + first_block + d * noise_blocks(size) + i / draws_per_block,
// in draw d, so it depends on no tiling, thread count or device. With a lag, the noise that lies so
// many blocks earlier is drawn again and subtracted.
//
// With b the width of a draw's bits w, and u(w) = (w + 1/2) 2^-b rounded to the math type:
//   normal   elements 2k and 2k + 1 are r cos(t) and r sin(t), with r = sqrt(-2 ln u(w[2k])) and
//            t = 2 pi w[2k + 1] 2^-b;
//   laplace  element k is -ln((m + 1/2) 2^(1 - b)), negated if w[k] is odd, with m = w[k] >> 1.
// In float32, where w[2k] or m is below kRefineBelow, the 1/2 becomes (c + 1/2) 2^-32, with c the
// word at the same place in the stream whose id has kCompanionBit set. So tails have 64 bits.
#pragma once

#include "common/types.h"

namespace lsops {

constexpr int kBlockWords = 16;
constexpr uint32_t kRefineBelow = uint32_t{1} << 16;
constexpr uint64_t kCompanionBit = uint64_t{1} << 63;

LSOPS_INLINE constexpr int draws_per_block(DType dtype) {
  return dtype == DType::float64 ? kBlockWords / 2 : kBlockWords;
}

LSOPS_INLINE constexpr int64_t noise_blocks(int64_t size, DType dtype) {
  return ceil_div(size, draws_per_block(dtype));
}

// Word is uint32_t or a vector of them; Rotate::template left<bits>(word) rotates it.
template <class Rotate, class Word>
LSOPS_INLINE void quarter_round(Word& a, Word& b, Word& c, Word& d) {
  a += b;
  d = Rotate::template left<16>(d ^ a);
  c += d;
  b = Rotate::template left<12>(b ^ c);
  a += b;
  d = Rotate::template left<8>(d ^ a);
  c += d;
  b = Rotate::template left<7>(b ^ c);
}

struct Nothing {
  LSOPS_INLINE void operator()(int /*round*/) const {}
};

// The keystream block whose counter has the halves `low` and `high`. meanwhile(round) is called
// before each even round.
template <class Rotate, class Word, class Meanwhile = Nothing>
LSOPS_INLINE void chacha20(const uint32_t (&key)[8], uint64_t id, Word low, Word high,
                           Word (&x)[kBlockWords], const Meanwhile& meanwhile = {}) {
  const Word zero{};
  const Word start[kBlockWords] = {zero + 0x61707865U,
                                   zero + 0x3320646eU,
                                   zero + 0x79622d32U,
                                   zero + 0x6b206574U,
                                   zero + key[0],
                                   zero + key[1],
                                   zero + key[2],
                                   zero + key[3],
                                   zero + key[4],
                                   zero + key[5],
                                   zero + key[6],
                                   zero + key[7],
                                   low,
                                   high,
                                   zero + uint32_t(id),
                                   zero + uint32_t(id >> 32)};
  for (int i = 0; i < kBlockWords; ++i) x[i] = start[i];
#ifdef __CUDA_ARCH__
#pragma unroll Rotate::kUnroll
#endif
  for (int round = 0; round < 20; round += 2) {
    meanwhile(round);
    quarter_round<Rotate>(x[0], x[4], x[8], x[12]);
    quarter_round<Rotate>(x[1], x[5], x[9], x[13]);
    quarter_round<Rotate>(x[2], x[6], x[10], x[14]);
    quarter_round<Rotate>(x[3], x[7], x[11], x[15]);
    quarter_round<Rotate>(x[0], x[5], x[10], x[15]);
    quarter_round<Rotate>(x[1], x[6], x[11], x[12]);
    quarter_round<Rotate>(x[2], x[7], x[8], x[13]);
    quarter_round<Rotate>(x[3], x[4], x[9], x[14]);
  }
  for (int i = 0; i < kBlockWords; ++i) x[i] += start[i];
}

}  // namespace lsops
