// Hands the Whittaker smoother's lines to the threads, a vector's worth at a time.
#include <algorithm>

#include "common/backend.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

void lsops::backend::smooth_lines(const WhittakerWork& work, const Context& context) {
  using namespace cpu;
  const WhittakerKernels& all = *kernels().whittaker;
  const WhittakerKernel& kernel = (work.lines <= 2 ? all.one : all.many)[work.order - 1];
  const int64_t groups = ceil_div(work.lines, kernel.lanes);
  const int threads =
      int(std::min<int64_t>(threads_for(work.lines * work.size, context.threads), groups));
  const Workspace<char> scratch(kernel.scratch_bytes(work.size), threads);
  parallel_for(groups, threads, true, [&](int thread, int64_t begin, int64_t end) {
    for (int64_t group = begin; group < end; ++group) {
      kernel.solve(work, group * kernel.lanes, scratch.get(thread));
    }
  });
}
