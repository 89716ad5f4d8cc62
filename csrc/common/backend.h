// What a back end provides. The bindings are linked once with each.
#pragma once

#include <cstddef>
#include <functional>

#include "common/whittaker_work.h"
#include "common/work.h"

namespace lsops {

// Where a call runs.
struct Context {
  int threads = 1;         // CPU
  int device = 0;          // CUDA: the device's index
  void* stream = nullptr;  // CUDA: torch's current stream on it
  // Uninitialized memory of the device, from torch's allocator. It is freed when the call returns,
  // which is safe for work queued on `stream`.
  std::function<void*(size_t bytes)> allocate;
};

namespace backend {

// Whether the reach of this filter fits the largest FFT block.
bool fft_fits(double sigma, int order, DType dtype);

// Whether step() can do this work; otherwise Python stages copies. Every back end serves every
// sink on rings that are contiguous, not joined, and without `noisy` or grids.
bool serves(const StepWork& work);

// These run without the GIL, and report failure by a std::exception.
void solve(const SolveWork& work, const Context& context);
void smooth_lines(const WhittakerWork& work, const Context& context);
void step(const StepWork& work, const Context& context);
void clip_sum(const ClipWork& work, const Context& context);

}  // namespace backend
}  // namespace lsops
