// Just enough of CUDA to run the kernels' own source on the host, for tests. See scheduler.cpp.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// Each declaration gets a heap allocation of its own, so AddressSanitizer knows its bounds, and
// every block finds it full of NaN.
#define LSOPS_SHARED(Type, name)   \
  static const char name##_site{}; \
  auto& name = *static_cast<Type*>(stand_in::shared(&name##_site, sizeof(Type)))

using std::fabs;
using std::fma;
using std::log;
using std::sqrt;

struct dim3 {
  explicit dim3(unsigned count = 0) : x(count) {}
  unsigned x;
};

extern dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorLaunchFailure,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion
};

namespace stand_in {

cudaError_t run(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void* shared(const void* site, size_t bytes);
uint64_t shuffle(unsigned mask, uint64_t value, int source_lane);

// For tests.
int64_t launches();
void set_seed(uint64_t seed);  // of the order of blocks, warps and lanes

template <class... Params, size_t... kIndex>
void call(void (*kernel)(Params...), void** arguments, std::index_sequence<kIndex...>) {
  kernel(*static_cast<const Params*>(arguments[kIndex])...);
}

}  // namespace stand_in

template <class... Params>
cudaError_t cudaLaunchKernel(void (*kernel)(Params...), dim3 grid, dim3 block, void** arguments,
                             size_t /*dynamic_shared_bytes*/, cudaStream_t /*stream*/) {
  static_assert((std::is_trivially_copyable_v<Params> && ...));
  static_assert(((sizeof(Params) + alignof(Params)) + ...) <= 32764, "too many bytes of arguments");
  return stand_in::run(grid.x, block.x, [&] {
    stand_in::call(kernel, arguments, std::index_sequence_for<Params...>{});
  });
}

const char* cudaGetErrorString(cudaError_t error);
inline cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

void __syncthreads(int line = __builtin_LINE());
void __syncwarp();

template <class Value>
Value __shfl_sync(unsigned mask, Value value, int source_lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = stand_in::shuffle(mask, bits, source_lane & 31);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class Value>
Value __shfl_xor_sync(unsigned mask, Value value, int flipped) {
  return __shfl_sync(mask, value, int(threadIdx.x) ^ flipped);
}

struct alignas(8) uint2 {
  unsigned word[2];
};

struct alignas(16) uint4 {
  unsigned word[4];
};

template <class Vector>
void __stwb(Vector* address, Vector value) {
  *address = value;
}

inline unsigned long long atomicAdd(unsigned long long* address, unsigned long long value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline unsigned __brev(unsigned word) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (word >> bit & 1) << (31 - bit);
  return reversed;
}

inline float __uint_as_float(unsigned bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// Like CUDA's, the sine keeps its relative accuracy near a half turn.
inline void sincospi(double half_turns, double* sine, double* cosine) {
  const double whole = std::nearbyint(half_turns), sign = std::fmod(whole, 2) == 0 ? 1 : -1;
  *sine = sign * std::sin(M_PI * (half_turns - whole));
  *cosine = sign * std::cos(M_PI * (half_turns - whole));
}

inline void sincospif(float half_turns, float* sine, float* cosine) {
  double wide_sine, wide_cosine;
  sincospi(half_turns, &wide_sine, &wide_cosine);
  *sine = float(wide_sine);
  *cosine = float(wide_cosine);
}
