// The order-1 solve as a scan. With a = pivot(sigma) and v = x (1 - a) / (1 + a),
//
//   y[i] = f[i] + a b[i + 1],   f[i] = v[i] + a f[i - 1],   b[i] = v[i] + a b[i + 1].
//
// A stretch of m elements turns the f that enters it into a^m f + tail, and likewise b. Such maps
// compose, so threads sweep their own runs and a scan joins them. Around a whole ring the map has
// a fixed point, tail / (1 - a^n), which is Sherman-Morrison's correction.
//
// The maps hold 1 - a^m, not a^m. That keeps its relative accuracy through every composition
// however near a is to 1, so float32 serves every sigma.
#pragma once

#include "common/filter.h"
#include "cuda/runtime.cuh"

namespace lsops::cuda {

// What a stretch does to one sweep. Zeros are the empty stretch.
template <class Real>
struct Carry {
  Real loss, sum;

  LSOPS_DEVICE_INLINE Real pass(Real entering) const {
    return fma(-loss, entering, entering) + sum;
  }
  LSOPS_DEVICE_INLINE Carry then(const Carry& next) const {
    return {fma(-next.loss, loss, loss) + next.loss, next.pass(sum)};
  }
};

// What a stretch does to both sweeps.
template <class Real>
struct Span {
  Real loss, tail, head;

  LSOPS_DEVICE_INLINE Carry<Real> forward() const { return {loss, tail}; }
  LSOPS_DEVICE_INLINE Carry<Real> backward() const { return {loss, head}; }
};

// The f just before a stretch and the b just after it.
template <class Real>
struct Entering {
  Real forward, backward;
};

// The stretches before and after one thread's, within its team, and the team's whole stretch.
template <class Real>
struct Neighbours {
  Carry<Real> before, after;
  Span<Real> whole;

  // What enters the team's stretch if it is a whole ring.
  LSOPS_DEVICE_INLINE Entering<Real> closed() const {
    return {whole.tail / whole.loss, whole.head / whole.loss};
  }
  LSOPS_DEVICE_INLINE Entering<Real> pass(Entering<Real> team) const {
    return {before.pass(team.forward), after.pass(team.backward)};
  }
};

template <class Real>
LSOPS_DEVICE_INLINE Carry<Real> from_below(Carry<Real> carry, int lanes) {
  return {__shfl_up_sync(kAllLanes, carry.loss, lanes),
          __shfl_up_sync(kAllLanes, carry.sum, lanes)};
}

template <class Real>
LSOPS_DEVICE_INLINE Carry<Real> from_above(Carry<Real> carry, int lanes) {
  return {__shfl_down_sync(kAllLanes, carry.loss, lanes),
          __shfl_down_sync(kAllLanes, carry.sum, lanes)};
}

// Teams are `team` consecutive threads, a power of two. The whole block calls this, once.
template <class Real>
LSOPS_DEVICE_INLINE Neighbours<Real> scan_team(Span<Real> own, int team) {
  using WarpSpans = Span<Real>[kWarps];
  LSOPS_SHARED(WarpSpans, warps);
  const int width = team < kLanes ? team : kLanes;
  const int lane = int(threadIdx.x) & (width - 1);
  Carry<Real> forward = own.forward(), backward = own.backward();
  for (int step = 1; step < width; step *= 2) {
    const Carry<Real> below = from_below(forward, step), above = from_above(backward, step);
    if (lane >= step) forward = below.then(forward);
    if (lane + step < width) backward = above.then(backward);
  }
  Neighbours<Real> result{from_below(forward, 1), from_above(backward, 1), {}};
  if (lane == 0) result.before = {};
  if (lane == width - 1) result.after = {};
  result.whole = {__shfl_sync(kAllLanes, forward.loss, width - 1, width),
                  __shfl_sync(kAllLanes, forward.sum, width - 1, width),
                  __shfl_sync(kAllLanes, backward.sum, 0, width)};
  if (team <= kLanes) return result;

  const int warp = int(threadIdx.x) / kLanes, count = team / kLanes, first = warp & -count;
  if (lane == 0) warps[warp] = result.whole;
  __syncthreads();  // every warp's span is written
  forward = backward = {};
  for (int up = first, down = first + count - 1; down >= first; ++up, --down) {
    if (up == warp) result.before = forward.then(result.before);
    if (down == warp) result.after = backward.then(result.after);
    forward = forward.then(warps[up].forward());
    backward = backward.then(warps[down].backward());
  }
  result.whole = {forward.loss, forward.sum, backward.sum};
  return result;
}

// The sweeps over the first `length` elements of a run, whose other elements are 0.
template <class Real>
struct Sweeps {
  Real pivot;
  Real gain;                  // what turns x into v
  Real loss[kRun<Real> + 1];  // 1 - a^length

  Sweeps(double sigma, double scale) {
    const double a = lsops::pivot(sigma);
    pivot = Real(a);
    gain = Real(scale * ((1 - a) / (1 + a)));
    double lost = 0;
    for (Real& entry : loss) {
      entry = Real(lost);
      lost = (1 - a) + a * lost;
    }
  }

  LSOPS_DEVICE_INLINE Span<Real> measure(const Real (&v)[kRun<Real>], int length) const {
    Span<Real> span{loss[length], 0, 0};
#pragma unroll
    for (int i = 0; i < kRun<Real>; ++i) {
      if (i < length) span.tail = fma(pivot, span.tail, v[i]);
      span.head = fma(pivot, span.head, v[kRun<Real> - 1 - i]);
    }
    return span;
  }

  // Replaces v by y.
  LSOPS_DEVICE_INLINE void solve(Real (&v)[kRun<Real>], int length, Entering<Real> sweep) const {
    Real forward[kRun<Real>];
#pragma unroll
    for (int i = 0; i < kRun<Real>; ++i) {
      forward[i] = sweep.forward = fma(pivot, sweep.forward, v[i]);
    }
#pragma unroll
    for (int i = kRun<Real> - 1; i >= 0; --i) {
      const Real y = fma(pivot, sweep.backward, forward[i]);
      if (i < length) sweep.backward = fma(pivot, sweep.backward, v[i]);
      v[i] = y;
    }
  }
};

}  // namespace lsops::cuda
