// Thomas's sweeps on a long piece, cut into one segment for each lane.
//
// Transposed, the recurrence is one multiply-add for each vector. The segments are swept from
// rest, and what enters each from its neighbour is added afterwards, as far as it reaches.
#pragma once

#include "cpu/simd/vec.h"

namespace lsops::cpu::LSOPS_ISA {

template <class Real>
class Segments {
 public:
  using V = Vec<Real>;
  static constexpr int64_t kWidth = kLanes<Real>;

  // How many of `count` elements to take, if any.
  LSOPS_INLINE static int64_t share(int64_t count) {
    constexpr int64_t kSquare = kWidth * kWidth;
    return count < 32 * kWidth ? 0 : count - count % kSquare;
  }

  // `y` holds `count` values between the two sweeps, and overlaps neither `in` nor `out`.
  LSOPS_INLINE Segments(const SweepPlan& plan, int64_t count, Real* y)
      : a_(Real(plan.power[1])),
        gain_(1 - a_),
        hop_(Real(plan.power[kWidth])),
        length_(count / kWidth),
        reach_(smaller(plan.reach, length_)),
        y_(y) {
    if (plan.reach < length_) return;
    decay_ = 1;
    double square = plan.power[1];
    for (int64_t rest = length_; rest > 0; rest /= 2, square *= square) {
      if (rest % 2 == 1) decay_ *= square;
    }
  }

  // Takes y just before the piece, and returns its last.
  template <class Idle>
  LSOPS_INLINE double forward(const Real* in, double carry, const Idle& idle) const {
    V value{};
    for (int64_t i = 0; i < length_; i += kWidth) {
      V x[kWidth];
      load_transposed(in + i, length_, x);
      LSOPS_UNROLL for (int k = 0; k < kWidth; ++k) {
        value = a_ * value + unfused(gain_ * x[k]);
        write(at(i + k), value);
      }
      idle();
    }
    V entering{};
    LSOPS_UNROLL for (int lane = 0; lane < kWidth; ++lane) {
      entering[lane] = Real(carry);
      carry = value[lane] + decay_ * carry;
    }
    V fading[kWidth];
    LSOPS_UNROLL for (int k = 0; k < kWidth; ++k) fading[k] = entering *= a_;
    for (int64_t i = 0; i < reach_; i += kWidth) {
      LSOPS_UNROLL for (int k = 0; k < kWidth; ++k) {
        write(at(i + k), read<V>(at(i + k)) + fading[k]);
        fading[k] *= hop_;
      }
    }
    return carry;
  }

  // Takes z just after the piece.
  template <class Idle>
  LSOPS_INLINE void backward(double carry, Real* out, const Idle& idle) const {
    V sums[kWidth]{};
    for (int64_t i = reach_ - kWidth; i >= 0; i -= kWidth) {
      LSOPS_UNROLL for (int k = 0; k < kWidth; ++k) {
        sums[k] = hop_ * sums[k] + gain_ * read<V>(at(i + k));
      }
    }
    V leaving{};
    LSOPS_UNROLL for (int k = kWidth - 1; k >= 0; --k) leaving = a_ * leaving + sums[k];
    V value{};
    LSOPS_UNROLL for (int lane = kWidth - 1; lane >= 0; --lane) {
      value[lane] = Real(carry);
      carry = leaving[lane] + decay_ * carry;
    }
    for (int64_t i = length_ - kWidth; i >= 0; i -= kWidth) {
      V z[kWidth];
      LSOPS_UNROLL for (int k = kWidth - 1; k >= 0; --k) {
        z[k] = value = a_ * value + unfused(gain_ * read<V>(at(i + k)));
      }
      store_transposed(z, length_, out + i);
      idle();
    }
  }

 private:
  LSOPS_INLINE Real* at(int64_t i) const { return y_ + i * kWidth; }

  Real a_, gain_, hop_;
  int64_t length_, reach_;
  Real* y_;
  double decay_ = 0;  // a^length
};

}  // namespace lsops::cpu::LSOPS_ISA
