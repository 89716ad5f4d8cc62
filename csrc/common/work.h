// Plain descriptions of the three kinds of work that a back end does. The bindings fill them in
// and check them, so a back end may trust them: pointers are aligned to their element (no
// further), sizes agree, numbers are finite and in range, and nothing written overlaps anything
// else, except where a comment allows it.
#pragma once

#include <cstdint>
#include <vector>

#include "common/types.h"

namespace lsops {

// A = I + sigma (-L)^order. Method::thomas implies order 1, and Method::fft that the back end's
// fft_fits() holds. With sigma 0 values pass through exactly, whatever the method.
struct Filter {
  double sigma = 0;
  int order = 1;
  Method method = Method::thomas;
};

// out = A^-1 in, along the middle axis of a contiguous (outer, size, inner) array; none is 0.
struct SolveWork {
  const void* in;
  void* out;  // may equal `in`
  DType dtype;
  int64_t outer, size, inner;
  Filter filter;
};

// One contiguous tensor of a list, smoothed as one cycle.
struct Ring {
  const void* in;        // null reads as zeros
  void* out;             // under Sink::store it may equal `in`; under Sink::sgd, the parameter
  void* momentum;        // of out_type; null without momentum
  int64_t size;          // at least 1
  uint64_t first_block;  // where this ring's noise starts, relative to the stream's position
  DType in_type;         // out_type or math_type(out_type)
  DType out_type;
  bool first_step;  // the momentum buffer is written but not read
};

struct Noise {
  StreamState* stream = nullptr;  // in the device's memory; null for no noise
  Distribution distribution = Distribution::normal;
  int draws = 1;  // 1 or 4: the noise is the sum of this many draws over its square root
  double scale = 0;
  uint64_t blocks = 0;  // how far the whole call advances the stream
};

// For each ring: sink(A^-1 (gain * (in + noise.scale * draw))), in math_type(out_type) or better.
struct StepWork {
  std::vector<Ring> rings;
  Noise noise;
  double gain = 1;  // always 1 under Sink::store
  Filter filter;
  Sink sink = Sink::store;
  SgdRule rule;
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
};

}  // namespace lsops
