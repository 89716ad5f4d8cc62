// A^-1 on the cycles of 2^bits complex points that fill a block's shared memory.
//
// The forward transform decimates in frequency and leaves the spectrum in bit-reversed order; the
// inverse decimates in time and starts from that order, so nothing is permuted. Stages are radix 4,
// after one of radix 2 where `bits` is odd. The last forward stage, the product with the spectrum
// and the first inverse stage are one pass. Twiddles and eigenvalues are computed where they are
// used, once for all of a thread's butterflies that share them: there is no table to build or keep.
#pragma once

#include "cuda/runtime.cuh"

namespace lsops::cuda {

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real re, im;

  LSOPS_DEVICE_INLINE Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  LSOPS_DEVICE_INLINE Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  LSOPS_DEVICE_INLINE Complex operator*(Real scale) const { return {re * scale, im * scale}; }
  LSOPS_DEVICE_INLINE Complex operator*(Complex z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
};

// A butterfly without its twiddles. The forward one's outputs, and the inverse one's inputs, are
// in bit-reversed order.
template <bool kInverse, class Real>
LSOPS_DEVICE_INLINE void butterfly(Complex<Real> (&z)[2]) {
  const Complex<Real> sum = z[0] + z[1];
  z[1] = z[0] - z[1];
  z[0] = sum;
}

template <bool kInverse, class Real>
LSOPS_DEVICE_INLINE void butterfly(Complex<Real> (&z)[4]) {
  const auto pair = [&](int a, int b) {
    const Complex<Real> sum = z[a] + z[b];
    z[b] = z[a] - z[b];
    z[a] = sum;
  };
  if constexpr (kInverse) {
    pair(0, 1);
    pair(2, 3);
    z[3] = {-z[3].im, z[3].re};
    pair(0, 2);
    pair(1, 3);
  } else {
    pair(0, 2);
    pair(1, 3);
    z[3] = {z[3].im, -z[3].re};
    pair(0, 1);
    pair(2, 3);
  }
}

constexpr int kLeastTransformBits = 6;

template <class Real>
class Transforms {
 public:
  static constexpr int kPoints = kTile<Real>;
  using Memory = Complex<Real>[kPoints];

  LSOPS_DEVICE_INLINE Transforms(Memory& memory, int bits) : memory_(memory), bits_(bits) {}

  LSOPS_DEVICE_INLINE Complex<Real>& operator()(int transform, int point) {
    return memory_[swizzle(transform << bits_ | point)];
  }

  // Multiplies by 2^bits A^-1. It has barriers at both ends.
  LSOPS_DEVICE_INLINE void filter(Real sigma, int order) {
    const int even_bits = bits_ & ~1;
    if (bits_ != even_bits) stage<2, false>(even_bits);
    for (int stride = even_bits - 2; stride > 0; stride -= 2) stage<4, false>(stride);
    multiply(sigma, order);
    for (int stride = 2; stride < even_bits; stride += 2) stage<4, true>(stride);
    if (bits_ != even_bits) stage<2, true>(even_bits);
    __syncthreads();  // the caller reads other threads' points
  }

 private:
  // Spreads strides of 1, 4 and a whole transform over the banks. It distributes over XOR.
  LSOPS_DEVICE_INLINE int swizzle(int index) const {
    return index ^ (index >> 4 & 3) * 5 ^ (index >> bits_ & 15);
  }

  // Calls work(z, index of z[0], whether it is the first) for each of this thread's butterflies,
  // whose points z are 2^stride_bits apart.
  template <int kRadix, class Work>
  LSOPS_DEVICE_INLINE void each_butterfly(int stride_bits, Work work) {
    __syncthreads();  // the points were last written by other threads
#pragma unroll 2
    for (int round = 0; round < kPoints / kRadix / kThreads; ++round) {
      const int number = round * kThreads + int(threadIdx.x);
      const int low = number & ((1 << stride_bits) - 1), index = (number - low) * kRadix + low;
      const int first = swizzle(index);
      Complex<Real> z[kRadix];
#pragma unroll
      for (int r = 0; r < kRadix; ++r) z[r] = memory_[first ^ swizzle(r << stride_bits)];
      work(z, index, round == 0);
#pragma unroll
      for (int r = 0; r < kRadix; ++r) memory_[first ^ swizzle(r << stride_bits)] = z[r];
    }
  }

  template <int kRadix, bool kInverse>
  LSOPS_DEVICE_INLINE void stage(int stride_bits) {
    const int stride = 1 << stride_bits;
    const Real step = Real(kInverse ? 2 : -2) / Real(stride * kRadix);
    Complex<Real> twiddle[kRadix] = {};
    each_butterfly<kRadix>(stride_bits, [&](Complex<Real>(&z)[kRadix], int index, bool first) {
      if (first || stride > kThreads) {
        Complex<Real>& root = twiddle[kRadix / 2];
        turn(step * Real(index & (stride - 1)), root.im, root.re);
        if constexpr (kRadix == 4) {
          twiddle[1] = root * root;
          twiddle[3] = twiddle[1] * root;
        }
      }
      if constexpr (!kInverse) butterfly<false>(z);
#pragma unroll
      for (int r = 1; r < kRadix; ++r) z[r] = z[r] * twiddle[r];
      if constexpr (kInverse) butterfly<true>(z);
    });
  }

  LSOPS_DEVICE_INLINE void multiply(Real sigma, int order) {
    const int size = 1 << bits_;
    Real response[4] = {};
    each_butterfly<4>(0, [&](Complex<Real>(&z)[4], int index, bool first) {
      if (first || size > 4 * kThreads) {
#pragma unroll
        for (int r = 0; r < 4; ++r) {
          const unsigned frequency = __brev(unsigned(index + r)) >> (32 - bits_);
          Real sine, cosine, stiffness = sigma;
          turn(Real(frequency) / Real(size), sine, cosine);
#pragma unroll 1
          for (int power = 0; power < order; ++power) stiffness *= 4 * sine * sine;
          response[r] = 1 / (1 + stiffness);
        }
      }
      butterfly<false>(z);
#pragma unroll
      for (int r = 0; r < 4; ++r) z[r] = z[r] * response[r];
      butterfly<true>(z);
    });
  }

  Memory& memory_;
  int bits_;
};

}  // namespace lsops::cuda
