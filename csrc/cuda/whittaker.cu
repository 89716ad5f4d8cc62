// The Whittaker smoother of common/whittaker.h, with a thread for each line. A block of the line
// lies in the thread's local memory, which a warp reads and writes in whole cache lines.
#include "common/whittaker.h"
#include "cuda/device_guard.cuh"

namespace lsops::cuda {
namespace {

constexpr int kPoints = 16;

template <int kOrder>
using Cost = whittaker::Cost<kOrder, double>;

// One thread's line, as solve_line() wants it.
template <int kOrder>
struct Line {
  const WhittakerWork& work;
  int64_t index;
  Cost<kOrder>* costs;  // (blocks, lines)

  LSOPS_INLINE Cost<kOrder>& saved(int64_t block) const {
    return costs[block * work.lines + index];
  }

  LSOPS_INLINE void load(int64_t first, int count, double* y, double* w) const {
    const double* values = work.y.start(index, work.inner);
    const double* weights = work.weights.start(index, work.inner);
    for (int i = 0; i < count; ++i) {
      y[i] = values[(first + i) * work.y.step];
      w[i] = weights[(first + i) * work.weights.step];
    }
  }

  LSOPS_INLINE void store(int64_t first, int count, const double* z) const {
    double* out = work.out.start(index, work.inner);
    for (int i = 0; i < count; ++i) out[(first + i) * work.out.step] = z[i];
  }

  LSOPS_INLINE void passing(int /*point*/) const {}
};

template <int kOrder>
__global__ void __launch_bounds__(kThreads, 2)
    whittaker_kernel(const __grid_constant__ WhittakerWork work, Cost<kOrder>* costs) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= work.lines) return;
  const Line<kOrder> line{work, index, costs};
  whittaker::Block<kOrder, double, kPoints> block;
  whittaker::solve_line(work, *work.sigmas.start(index, work.inner), line, block);
}

template <int kOrder>
void launch_order(const WhittakerWork& work, const Context& context) {
  auto* costs = allocate<Cost<kOrder>>(context, (work.size - 1) / kPoints * work.lines);
  launch(whittaker_kernel<kOrder>, ceil_div(work.lines, kThreads), context, work, costs);
}

}  // namespace
}  // namespace lsops::cuda

void lsops::backend::smooth_lines(const WhittakerWork& work, const Context& context) {
  using namespace cuda;
  constexpr decltype(&launch_order<1>) kByOrder[WhittakerWork::kMaxOrder] = {
      launch_order<1>, launch_order<2>, launch_order<3>};
  const DeviceGuard guard(context.device);
  kByOrder[work.order - 1](work, context);
}
