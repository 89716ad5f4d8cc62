// The solve of any order for rings so short that a product with the circulant A^-1 is cheapest:
//
//   y[i] = sum over d < n of tap[d] x[(i + d) mod n],   tap[d] = mean over k of
//   cos(2 pi k d / n) / eigenvalue[k].
#include "common/filter.h"
#include "cuda/box.cuh"
#include "cuda/kernels.h"

namespace lsops::cuda {
namespace {

template <class Real>
struct Taps {
  Real tap[kMostDirect] = {};

  Taps(const Filter& filter, int size) {
    double cosine[kMostDirect], spectrum[kMostDirect];
    for (int k = 0; k < size; ++k) {
      cosine[k] = std::cos(2 * kPi * k / size);
      spectrum[k] = inverse_eigenvalue(filter.sigma, filter.order, k, size);
    }
    for (int d = 0; 2 * d <= size; ++d) {
      double sum = 0;
      for (int k = 0, angle = 0; k < size; ++k) {
        sum += spectrum[k] * cosine[angle];
        angle += angle + d < size ? d : d - size;
      }
      tap[d] = tap[(size - d) % size] = Real(sum / size);
    }
  }
};

template <class Real>
using Cells = Real[kTile<Real>];

template <class Real>
__global__ void __launch_bounds__(kThreads, 3)
    direct_kernel(const __grid_constant__ Boxes<Real> boxes,
                  const __grid_constant__ Taps<Real> taps) {
  LSOPS_SHARED(Cells<Real>, cells);
  const Box<Real> box(boxes);
  Real v[kRun<Real>];
  box.load(v, [](int) { return false; });
#pragma unroll
  for (int j = 0; j < kRun<Real>; ++j) cells[threadIdx.x + j * kThreads] = v[j];
  __syncthreads();  // a sum takes other threads' cells

  // Tap 0 is the largest, so it goes last: added first, it would round every other term.
  const int size = box.length();
#pragma unroll
  for (Real& value : v) value = 0;
#pragma unroll 1
  for (int d = size - 1; d >= 0; --d) {
    const int ahead = d << boxes.inner_bits, behind = ahead - (size << boxes.inner_bits);
#pragma unroll
    for (int j = 0; j < kRun<Real>; ++j) {
      // A cell past the ring's end goes back by at most `size` too, so it stays in the box.
      const int step = box.at(j) + d < size ? ahead : behind;
      v[j] = fma(taps.tap[d], cells[int(threadIdx.x) + j * kThreads + step], v[j]);
    }
  }
  box.store(v);
}

}  // namespace

void multiply_directly(const SolveWork& work, const Context& context) {
  with_math_type(work.dtype, [&](auto zero) {
    using Real = decltype(zero);
    const Boxes<Real> boxes(work, ceil_log2(work.size));
    launch(direct_kernel<Real>, boxes.count(), context, boxes,
           Taps<Real>(work.filter, int(work.size)));
  });
}

}  // namespace lsops::cuda
