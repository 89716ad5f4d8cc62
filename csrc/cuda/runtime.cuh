// Launches, workspace and the shape of a block: what every kernel needs from the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/backend.h"

// Declares a block's shared memory. The tests' host build supplies a checked version.
#ifndef LSOPS_SHARED
#define LSOPS_SHARED(Type, name) __shared__ Type name
#endif

#define LSOPS_DEVICE_INLINE __device__ __forceinline__

namespace lsops::cuda {

constexpr int kThreads = 256;  // in every block of every kernel
constexpr int kLanes = 32;
constexpr int kWarps = kThreads / kLanes;
constexpr unsigned kAllLanes = 0xffffffffU;

// A thread works on a run of 64 bytes, which is also what one ChaCha20 block gives noise for.
template <class Real>
constexpr int kRun = 64 / int(sizeof(Real));

template <class Real>
using Run = Real[kRun<Real>];

template <class Real>
constexpr int kTile = kThreads * kRun<Real>;

template <class Real>
constexpr DType kTypeOf = std::is_same_v<Real, double> ? DType::float64 : DType::float32;

// The least b with 2^b >= count.
constexpr int ceil_log2(int64_t count) {
  int bits = 0;
  while (int64_t{1} << bits < count) ++bits;
  return bits;
}

// `count`, brought into [0, most].
template <class Integer>
LSOPS_INLINE int clamp_count(Integer count, int most) {
  const Integer capped = count < most ? count : most;
  return capped > 0 ? int(capped) : 0;
}

template <class Real>
LSOPS_DEVICE_INLINE Real warp_sum(Real value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

// The sine and cosine of pi * half_turns.
LSOPS_DEVICE_INLINE void turn(float half_turns, float& sine, float& cosine) {
  sincospif(half_turns, &sine, &cosine);
}

LSOPS_DEVICE_INLINE void turn(double half_turns, double& sine, double& cosine) {
  sincospi(half_turns, &sine, &cosine);
}

// A square root within 2^-23 of the true one, relatively, in one instruction. Denormals count as 0.
LSOPS_DEVICE_INLINE float quick_root(float value) {
#ifdef __CUDACC__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return stand_in::approximate_root(value);
#endif
}

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  std::string message = std::string("lsops could not ") + action + ": " + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    message += "; reinstall lsops on this machine with CUDAARCHS=native";
  }
  throw std::runtime_error(message);
}

inline uint32_t grid_size(int64_t blocks) {
  if (blocks > INT32_MAX) {
    throw std::length_error("the work needs " + std::to_string(blocks) +
                            " CUDA blocks, but a launch holds at most 2^31 - 1");
  }
  return uint32_t(blocks);
}

// common_type_t leaves the kernel alone to decide the arguments' types.
template <class... Params>
void launch(void (*kernel)(Params...), int64_t blocks, const Context& context,
            const std::common_type_t<Params>&... arguments) {
  void* addresses[] = {const_cast<Params*>(&arguments)...};
  check(cudaLaunchKernel(kernel, dim3(grid_size(blocks)), dim3(kThreads), addresses, 0,
                         static_cast<cudaStream_t>(context.stream)),
        "launch a CUDA kernel");
}

template <class Item>
Item* allocate(const Context& context, int64_t count) {
  return count == 0 ? nullptr : static_cast<Item*>(context.allocate(size_t(count) * sizeof(Item)));
}

// Calls `work` with a value of the type that `dtype` is computed in.
template <class Work>
void with_math_type(DType dtype, Work work) {
  if (dtype == DType::float64) return work(double{});
  return work(float{});
}

}  // namespace lsops::cuda
