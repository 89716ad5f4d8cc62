// What only the stand-in's module has: its controls, and small kernels with known faults.
#include <pybind11/stl.h>

#include "bindings/operations.h"
#include "cuda/runtime.cuh"

namespace lsops {
namespace {

using cuda::kThreads;
using Numbers = int[kThreads];

// out[t] = kThreads - 1 - t, by way of shared memory, with a barrier in the first `waiting`
// threads.
__global__ void reverse_kernel(int* out, unsigned waiting) {
  LSOPS_SHARED(Numbers, numbers);
  numbers[threadIdx.x] = int(threadIdx.x);
  if (threadIdx.x < waiting) __syncthreads();
  out[threadIdx.x] = numbers[kThreads - 1 - threadIdx.x];
}

__global__ void shuffle_kernel(unsigned taking_part) {
  if (threadIdx.x < taking_part) __shfl_xor_sync(cuda::kAllLanes, 1.F, 1);
}

}  // namespace

void bind_backend(py::module_& module) {
  module.def("launches", &stand_in::launches);
  module.def("set_seed", &stand_in::set_seed);
  module.def("reverse", [](int64_t blocks, unsigned waiting) {
    std::vector<int> out(kThreads);
    cuda::launch(reverse_kernel, blocks, Context{}, out.data(), waiting);
    return out;
  });
  module.def("shuffle",
             [](unsigned taking_part) { cuda::launch(shuffle_kernel, 1, Context{}, taking_part); });
}

}  // namespace lsops
