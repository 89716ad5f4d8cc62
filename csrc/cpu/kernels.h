// The vector kernels of one instruction set, as the drivers see them. Each works on a piece that
// fits the cache, on one thread, and allocates nothing.
#pragma once

#include "common/noise.h"
#include "common/rules.h"
#include "cpu/layer_kernels.h"
#include "cpu/whittaker_kernels.h"

namespace lsops::cpu {

constexpr int kMaxLanes = 16;
constexpr int64_t kCacheLine = 64;
constexpr int64_t kBlockBytes = int64_t{kBlockWords} * 4;

// Up to this length, multiplying by A^-1 costs less than starting a sweep or a transform.
constexpr int64_t kShortLine = 32;

// Into the second-level cache. The address need not be valid.
LSOPS_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
}

// For a last use, after which the line need not be kept.
LSOPS_INLINE void prefetch_once(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 0);  // NOLINT(*-int-to-ptr)
}

// Memory that the caller needs next. A kernel that is busy in the cache asks for it meanwhile.
// The first stream is the input that follows the kernel's own.
struct Prefetch {
  static constexpr int kStreams = 4;
  uintptr_t address[kStreams];
  uintptr_t item_size[kStreams];  // 0 for an unused stream

  // From element `first` of `data` on, unless that is null.
  LSOPS_INLINE void set(int stream, const void* data, DType dtype, int64_t first) {
    if (data == nullptr) return;
    item_size[stream] = uintptr_t(lsops::item_size(dtype));
    address[stream] = uintptr_t(data) + uintptr_t(first) * item_size[stream];
  }

  LSOPS_INLINE void skip(int64_t elements) {
    for (int k = 0; k < kStreams; ++k) address[k] += item_size[k] * uintptr_t(elements);
  }
};

// Order 1 as two sweeps with the pivot a.
struct SweepPlan {
  double power[kMaxLanes + 1];  // a^k
  int64_t reach;                // rounded up to whole vectors
};

// How the averages from the two ends of a whole line give what enters at one of them.
struct Closure {
  double own, other;

  LSOPS_INLINE double entering(double here, double there) const {
    return own * here + other * there;
  }
};

// Order 2 as two sweeps of y[i] = gain x[i] + near y[i - 1] + far y[i - 2].
template <class Real>
struct BiquadPlan {
  Real gain, near, far;
  int64_t halo;  // whole vectors
};

// The circular convolution of a power-of-two block.
template <class Real>
struct FftTables {
  int64_t size;
  const Real* cos;       // cos[span + j] + i sin[span + j] = exp(-i pi j / span)
  const Real* sin;       //   for each power of two `span` below size, and j < span
  const Real* spectrum;  // bit-reversed, and then each lanes x lanes square transposed
};

// The draws of one ring: `stream.position` is its first block.
struct RingNoise {
  StreamState stream;
  Distribution distribution;
  int draws;
  uint64_t blocks_per_draw;
  double scale;
  uint64_t lag;
};

// Examples that are read side by side. That keeps more loads in flight, and visits the sum less.
constexpr int kAbreast = 4;

// `count` elements at the same place in each of these examples.
struct ExampleChunks {
  const void* added[kAbreast];
  double factor[kAbreast];
  const void* measured[kAbreast];
  int64_t count;
  DType dtype;
  bool crowded;  // the cache is short of room, so what has been added should leave it
};

// Equally spaced lines of values in the cache.
template <class Value>
struct Panel {
  Value* data;
  int64_t pitch;
};

// `count` consecutive elements of a parameter and of its state.
struct Weights {
  void* param;
  void* state[kMaxStates];
  int64_t count;
  DType dtype;
};

// Updates the weights by the gradient gain * grad.
template <class Real, class Rule>
struct UpdateKernel {
  void (*update)(const Rule& rule, const Progress& progress, const Real* grad, Real gain,
                 const Weights& weights, const Prefetch& prefetch);
};

template <class Real, class... Rule>
struct UpdateKernels : UpdateKernel<Real, Rule>... {};

// Real is the math type of every DType passed beside it.
template <class Real>
struct TypedKernels {
  int lanes;

  void (*load)(const void* in, DType dtype, int64_t count, Real* out);
  void (*store)(const Real* in, Real gain, int64_t count, DType dtype, void* out);
  // Element i of line l is in[i * stride + l].
  void (*load_columns)(const void* in, DType dtype, int64_t stride, int64_t count, int64_t width,
                       Panel<Real> out);
  void (*store_columns)(Panel<const Real> in, int64_t count, int64_t width, DType dtype,
                        int64_t stride, void* out);
  // Between rows[position * stride + channel] and ordered[channel * positions + position].
  void (*order_channels)(const void* rows, DType dtype, int64_t stride, int64_t channels,
                         int64_t positions, Real* ordered, const Prefetch& prefetch);
  void (*channels_last)(const Real* ordered, int64_t channels, int64_t positions, Real* rows);

  // (1 - a) sum a^k x[k], and the same from the other end.
  double (*head_average)(const SweepPlan& plan, const Real* x, int64_t count);
  double (*tail_average)(const SweepPlan& plan, const Real* x, int64_t count);
  // Solves for a piece of a ring, given those averages of all that lies left and right of it.
  // `out` may be `in`; `scratch` holds `count` values.
  void (*sweep)(const SweepPlan& plan, const Real* in, int64_t count, double left, double right,
                Real* scratch, Real* out, const Prefetch& prefetch);
  // Solves for `width` whole lines.
  void (*sweep_rings)(const SweepPlan& plan, Panel<const Real> in, int64_t count, int64_t width,
                      Closure closure, Real* scratch, Panel<Real> out, const Prefetch& prefetch);

  // out[i] = state = a state + (1 - a) in[i], for `count` rows of `width` independent values.
  void (*sweep_columns)(Real a, Panel<const Real> in, int64_t count, int64_t width, Real* state,
                        Panel<Real> out);
  // The same with a pivot for each of them.
  void (*sweep_each_column)(const Real* a, Panel<const Real> in, int64_t count, int64_t width,
                            Real* state, Panel<Real> out);

  // Filters the two blocks, each of tables.size values, into re and im.
  void (*fft_filter)(const FftTables<Real>& tables, const Real* first, const Real* second, Real* re,
                     Real* im, const Prefetch& prefetch);

  // Multiplies `width` lines by a circulant matrix, whose entry (i, j) is response[count + i - j].
  // It reads and writes up to kMaxLanes values past the end of `response` and of the packed `out`.
  void (*circulant)(const Real* response, Panel<const Real> in, int64_t count, int64_t width,
                    Real* out);

  // Multiplies each `points` of `count` values by a symmetric matrix. It reads and writes up to
  // 2 kMaxLanes values past the end of the matrix's rows and of `out`.
  void (*dense)(Panel<const Real> matrix, int64_t points, const Real* in, int64_t count, Real* out,
                const Prefetch& prefetch);

  // Solves in place for `count` values, a multiple of lanes^2, that have a halo at each end.
  // `scratch` holds count + lanes * halo values.
  void (*biquad)(const BiquadPlan<Real>& plan, Real* x, int64_t count, Real* scratch,
                 const Prefetch& prefetch);

  // out = in + the noise of elements [first, first + count). A null `in` is zeros.
  void (*add_noise)(const RingNoise& noise, int64_t first, int64_t count, const Real* in, Real* out,
                    const Prefetch& prefetch);

  WithRules<UpdateKernels, Real> updates;

  // sum += factor * added, and measures[k] = the sum of measured[k]'s squares or magnitudes.
  void (*add_and_measure)(const ExampleChunks& chunks, Norm norm, Real* sum, double* measures);
};

struct Kernels {
  TypedKernels<float> f32;
  TypedKernels<double> f64;
  void (*widen)(const float* in, int64_t count, double* out);
  void (*narrow)(const double* in, int64_t count, float* out);
  void (*keystream)(const StreamState& stream, void* out, int64_t bytes);
  const Layers* layers;
  const WhittakerKernels* whittaker;
};

}  // namespace lsops::cpu
