// Plain descriptions of the three kinds of work that a back end does. The bindings fill them in
// and check them, so a back end may trust them: pointers are aligned to their element (no
// further), sizes agree, numbers are finite and in range, and nothing written overlaps anything
// else, except where a comment allows it.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "common/rules.h"

namespace lsops {

// A = I + sigma (-L)^order. Method::thomas implies order 1, and Method::fft that the back end's
// fft_fits() holds. With sigma 0 values pass through exactly, whatever the method.
struct Filter {
  double sigma = 0;
  int order = 1;
  Method method = Method::thomas;
  Boundary boundary = Boundary::periodic;  // reflect: with Method::thomas, or with a step's grids
};

// out = A^-1 in, along the middle axis of a contiguous (outer, size, inner) array; none is 0.
struct SolveWork {
  const void* in;
  void* out;  // may equal `in`
  DType dtype;
  int64_t outer, size, inner;
  Filter filter;
  // If not null, an (outer, inner) array in the device's memory replaces filter.sigma, and the
  // method is Thomas. It is unchecked: for a sigma that is negative or not finite, the CPU throws
  // before it writes, and a GPU fills that line with NaN.
  const double* sigmas = nullptr;
};

// Where a tensor's elements lie. In its row-major order it is an (outer, channels, positions)
// array, and in memory an (outer, positions, channels) one, as torch's channels_last is.
struct Layout {
  int32_t channels = 1, positions = 1;  // both 1 if it is contiguous, and else both above 1

  LSOPS_INLINE bool contiguous() const { return positions == 1; }
  LSOPS_INLINE bool operator==(const Layout& other) const {
    return channels == other.channels && positions == other.positions;
  }
};

// One tensor of a list. Smoothing and noise follow its row-major order, whatever the layouts.
struct Ring {
  const void* in;        // null reads as zeros
  void* out;             // under StoreOnly it may equal `in`; under a rule, the parameter
  int64_t size;          // at least 1
  uint64_t first_block;  // where this ring's noise starts, relative to the stream's position
  DType in_type;         // out_type or math_type(out_type)
  DType out_type;
  Layout in_layout{}, out_layout{};

  // Only under a rule. These arrays have out's type and layout.
  void* state[kMaxStates]{};  // the rule's states(), and then null
  void* noisy = nullptr;      // if not null, receives noisy_gain * (in + noise), unsmoothed
  Progress progress{};
};

struct Axis {
  int64_t size;  // at least 2
  bool solved;

  bool operator==(const Axis& other) const { return size == other.size && solved == other.solved; }
};

// The last axes of a tensor that is a batch of such grids, with at most kSmallGrid points.
using Grid = std::vector<Axis>;

struct Noise {
  StreamState* stream = nullptr;  // in the device's memory; null for no noise
  Distribution distribution = Distribution::normal;
  int draws = 1;  // 1 or 4: the noise is the sum of this many draws over its square root
  double scale = 0;
  uint64_t blocks = 0;  // how far the whole call advances the stream
  uint64_t lag = 0;     // if not 0, at least `blocks`
};

// What becomes of the smoothed values: they are stored, or an update rule takes them.
struct StoreOnly {};
using Sink = WithRules<std::variant, StoreOnly>;

// For each ring: sink(A^-1 (gain * (in + noise.scale * draw))), in math_type(out_type) or better.
struct StepWork {
  std::vector<Ring> rings;
  bool joined = false;  // they form one cycle, in their order, and have one math type
  // Empty, or one for each ring, on which A then acts. That implies sigma > 0, and not joined.
  std::vector<Grid> grids;
  Noise noise;
  double gain = 1;        // always 1 under StoreOnly
  double noisy_gain = 1;  // the gain, but for the sign that `maximize` gives that
  Filter filter;
  Sink sink;
};

// One parameter's per-example gradients, and their sum.
struct Samples {
  const void* data;  // example b is `size` contiguous elements from element b * stride
  void* sum;         // of math_type(dtype)
  int64_t size;      // at least 1
  int64_t stride;    // at least 0
  double bound;      // the same in every tensor unless per_layer
  DType dtype;
};

// sum (+)= the examples, each times clip_factor() of its norm over all tensors, or over each tensor
// alone if per_layer. An example whose factor is 0 is left out, never multiplied.
struct ClipWork {
  std::vector<Samples> tensors;
  int64_t batch;  // may be 0
  Norm norm;
  bool per_layer;
  bool accumulate;  // false: the sums' old contents are ignored
  bool automatic;
};

}  // namespace lsops
