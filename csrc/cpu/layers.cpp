#include "cpu/layers.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

namespace lsops::cpu {
namespace {

template <class Real>
const LayerKernels<Real>& layer_kernels() {
  if constexpr (std::is_same_v<Real, float>) {
    return kernels().layers->f32;
  } else {
    return kernels().layers->f64;
  }
}

// Calls body(thread, item) for every item, in an equal stretch on each thread.
template <class Body>
void each_item(int64_t count, int threads, const Body& body) {
  on_threads(threads, false, [&](int thread) {
    const int64_t end = count * (thread + 1) / threads;
    for (int64_t item = count * thread / threads; item < end; ++item) body(thread, item);
  });
}

int threads_for_items(int64_t items, int64_t elements, int wanted) {
  return int(std::clamp<int64_t>(items, 1, threads_for(elements, wanted)));
}

// Where the taps, the output's rows and the elements lie in one group's input with its margins.
struct PaddedInput {
  explicit PaddedInput(const ConvShape& shape) {
    const auto& [z, y, x] = shape.axes;
    const int64_t plane = y.span() * x.span();
    const int64_t channel = z.span() * plane;
    for (int64_t k = 0; k < shape.channels * z.kernel * y.kernel * x.kernel; ++k) {
      const int64_t line = k / x.kernel;
      taps.push_back(line / (y.kernel * z.kernel) * channel +
                     line / y.kernel % z.kernel * z.dilation * plane +
                     line % y.kernel * y.dilation * x.span() + k % x.kernel * x.dilation);
    }
    for (int64_t row = 0; row < z.output * y.output; ++row) {
      rows.push_back(row / y.output * z.stride * plane + row % y.output * y.stride * x.span());
    }
    const int64_t spare = shape.channels * channel;  // takes the elements that no tap reads
    const int64_t pixels = z.input * y.input * x.input;
    size = spare + 1;
    slots.assign(size_t(shape.channels * pixels), spare);
    const auto inside = [](const ConvAxis& axis) {
      return std::min(axis.input, axis.span() - axis.padding);
    };
    for (int64_t c = 0; c < shape.channels; ++c) {
      for (int64_t k = 0; k < inside(z); ++k) {
        for (int64_t j = 0; j < inside(y); ++j) {
          const int64_t line = c * channel + (k + z.padding) * plane + (j + y.padding) * x.span();
          for (int64_t i = 0; i < inside(x); ++i) {
            const int64_t pixel = (k * y.input + j) * x.input + i;
            const int64_t from =
                shape.input_channels_last ? pixel * shape.channels + c : c * pixels + pixel;
            slots[size_t(from)] = line + x.padding + i;
          }
        }
      }
    }
  }

  int64_t size;
  std::vector<int64_t> taps, rows, slots;
};

constexpr int64_t kTall = 16;
constexpr int64_t kSmallSums = 1 << 14;  // elements, of which there may be a few copies

template <class Real>
struct Clipper {
  Clipper(const std::vector<OuterProducts<Real>>& all, const Clipping& settings)
      : terms(all), clipping(settings), weights(settings.examples) {
    for (const auto& term : terms) {
      reads += term.height + term.width;
      if (term.sum != nullptr) sum_size += term.height * term.width;
    }
  }

  void find_factors(int64_t first, int64_t last) const {
    // Squares that underflow are counted as the smallest normal number.
    const auto squares = [&](const Real* rows, int64_t count, int64_t example) {
      return simd.sum_of_squares(rows + example * count, count) +
             double(count) * double{std::numeric_limits<Real>::min()};
    };
    for (int64_t b = first; b < last; ++b) {
      double total = clipping.others == nullptr ? 0 : clipping.others[b];
      for (const auto& term : terms) {
        total += squares(term.right, term.width, b) *
                 (term.left == nullptr ? 1 : squares(term.left, term.height, b));
      }
      const double ratio = clipping.bound / (clipping.scale * std::sqrt(total) + 1e-6);
      clipping.factors[b] = std::isfinite(total) ? clipping.scale * std::min(ratio, 1.0) : 0;
      weights.get()[b] = Real(clipping.factors[b]);
    }
  }

  void add(const OuterProducts<Real>& term, int64_t first, int64_t last, int64_t column,
           int64_t width, Real* sum) const {
    simd.add_outer(weights.get() + first,
                   term.left == nullptr ? nullptr : term.left + first * term.height, term.height,
                   term.right + first * term.width + column, term.width, width, last - first,
                   sum + column);
  }

  // A few examples are measured and then added while they are in the cache. Each of a fixed number
  // of shares of the batch has sums of its own.
  void by_examples(int threads) const {
    constexpr int64_t kAtOnce = 16;
    const int64_t shares = std::clamp<int64_t>(clipping.examples / (4 * kAtOnce), 1, 4);
    const Workspace<Real> partial(sum_size, int(shares));
    each_item(shares, int(std::min<int64_t>(threads, shares)), [&](int, int64_t share) {
      std::fill_n(partial.get(int(share)), sum_size, Real{0});
      const int64_t end = clipping.examples * (share + 1) / shares;
      for (int64_t first = clipping.examples * share / shares; first < end; first += kAtOnce) {
        const int64_t last = std::min(first + kAtOnce, end);
        find_factors(first, last);
        Real* sum = partial.get(int(share));
        for (const auto& term : terms) {
          if (term.sum == nullptr) continue;
          add(term, first, last, 0, term.width, sum);
          sum += term.height * term.width;
        }
      }
    });
    int64_t offset = 0;
    for (const auto& term : terms) {
      if (term.sum == nullptr) continue;
      const int64_t size = term.height * term.width;
      if (!clipping.accumulate) std::fill_n(term.sum, size, Real{0});
      for (int share = 0; share < shares; ++share) {
        const Real* own = partial.get(share) + offset;
        for (int64_t i = 0; i < size; ++i) term.sum[i] += own[i];
      }
      offset += size;
    }
  }

  // Rows [first, last) of a sum. Behind a ReLU, half of the left factor is zero, and is skipped.
  void add_tall(const OuterProducts<Real>& term, int64_t first, int64_t last,
                SparseScratch<Real>& scratch) const {
    for (int64_t i = first; i < last; i += kSparseHeight) {
      for (int64_t b = 0; b < clipping.examples; b += kSparseRows) {
        simd.add_sparse_outer(weights.get() + b, term.left + b * term.height + i, term.height,
                              std::min(kSparseHeight, last - i), term.right + b * term.width,
                              term.width, std::min(kSparseRows, clipping.examples - b),
                              clipping.accumulate || b > 0, scratch, term.sum + i * term.width);
      }
    }
  }

  void by_terms(int threads) const {
    each_item(clipping.examples, threads, [&](int, int64_t b) { find_factors(b, b + 1); });
    const Workspace<SparseScratch<Real>> scratch(1, threads);
    on_threads(threads, false, [&](int thread) {
      constexpr int64_t kUnit = kMaxLanes;    // so that the same columns get the scalar code
      constexpr int64_t kStrip = 64 * kUnit;  // whose sums stay in the cache
      for (const auto& term : terms) {
        if (term.sum == nullptr) continue;
        if (term.height > kTall) {
          add_tall(term, term.height * thread / threads, term.height * (thread + 1) / threads,
                   *scratch.get(thread));
          continue;
        }
        const int64_t units = ceil_div(term.width, kUnit);
        const int64_t end = std::min(units * (thread + 1) / threads * kUnit, term.width);
        for (int64_t j = units * thread / threads * kUnit; j < end; j += kStrip) {
          const int64_t width = std::min(kStrip, end - j);
          for (int64_t i = 0; i < term.height && !clipping.accumulate; ++i) {
            std::fill_n(term.sum + i * term.width + j, width, Real{0});
          }
          add(term, 0, clipping.examples, j, width, term.sum);
        }
      }
    });
  }

  const LayerKernels<Real>& simd = layer_kernels<Real>();
  const std::vector<OuterProducts<Real>>& terms;
  const Clipping& clipping;
  Workspace<Real> weights;
  int64_t reads = 0;  // for each example
  int64_t sum_size = 0;
};

}  // namespace

template <class Real>
void LayerGradients<Real>::convolution(const ConvShape& shape, const Real* grad, const Real* x,
                                       Real* out, int threads) {
  const LayerKernels<Real>& simd = layer_kernels<Real>();
  const PaddedInput padded(shape);
  const ConvAxis& width = shape.axes[2];
  const auto taps = int64_t(padded.taps.size());
  const LaneConvolution lanes{padded.taps.data(),          taps,         padded.rows.data(),
                              int64_t(padded.rows.size()), width.output, width.stride};
  const auto inputs = int64_t(padded.slots.size());
  const int64_t places = lanes.row_count * lanes.row_length;
  const int64_t all = shape.groups * shape.filters;

  // An item is some filters of one group, for a vector of examples. They share its input. With the
  // channels last, one place's filters should fill whole vectors.
  const int64_t filters = std::min<int64_t>(shape.filters, shape.grad_channels_last ? 48 : 24);
  const int64_t slices = ceil_div(shape.filters, filters);
  const int64_t items = ceil_div(shape.examples, int64_t{simd.lanes}) * shape.groups * slices;
  threads = threads_for_items(items, items * filters * places * taps, threads);
  const Workspace<Real> input(padded.size * simd.lanes, threads);
  const Workspace<Real> grads(filters * places * simd.lanes, threads);
  const Workspace<Real> sums(filters * taps * simd.lanes, threads);
  std::vector<int64_t> loaded(size_t(threads), -1);
  std::vector<int64_t> grad_slots(size_t(shape.grad_channels_last ? filters : filters * places));
  for (size_t i = 0; i < grad_slots.size(); ++i) {
    grad_slots[i] = int64_t(i) * (shape.grad_channels_last ? places : 1);
  }

  each_item(items, threads, [&](int thread, int64_t item) {
    const int64_t source = item / slices;
    const int64_t example = source / shape.groups * simd.lanes;
    const int64_t group = example * shape.groups + source % shape.groups;
    const int64_t first = item % slices * filters;
    const int64_t count = std::min(filters, shape.filters - first);
    const auto used = int(std::min<int64_t>(simd.lanes, shape.examples - example));
    int64_t& held = loaded[size_t(thread)];
    if (held < 0) std::fill_n(input.get(thread), padded.size * simd.lanes, Real{0});
    if (held != source) {
      simd.to_lanes(x + group * inputs, shape.groups * inputs, used, padded.slots.data(), inputs,
                    input.get(thread));
    }
    held = source;
    const int64_t filter = group * shape.filters + first;
    if (shape.grad_channels_last) {
      const Real* from = grad + example * all * places + filter % all;
      for (int64_t place = 0; place < places; ++place) {
        simd.to_lanes(from + place * all, all * places, used, grad_slots.data(), count,
                      grads.get(thread) + place * simd.lanes);
      }
    } else {
      simd.to_lanes(grad + filter * places, all * places, used, grad_slots.data(), count * places,
                    grads.get(thread));
    }
    simd.correlate(lanes, input.get(thread), grads.get(thread), count, sums.get(thread));
    simd.from_lanes(sums.get(thread), count * taps, used, all * taps, out + filter * taps);
  });
}

template <class Real>
void LayerGradients<Real>::layer_norm(const Real* grad, const Real* x,
                                      const std::array<int64_t, 3>& shape, double eps, bool centred,
                                      Real* weight, Real* bias, int threads) {
  const LayerKernels<Real>& simd = layer_kernels<Real>();
  const int64_t size = shape[1] * shape[2];
  each_item(shape[0], threads_for_items(shape[0], shape[0] * size, threads), [&](int, int64_t b) {
    simd.layer_norm(grad + b * size, x + b * size, shape[1], shape[2], eps, centred,
                    weight + b * shape[2], bias + b * shape[2]);
  });
}

template <class Real>
void LayerGradients<Real>::group_norm(const Real* grad, const Real* x,
                                      const std::array<int64_t, 3>& shape, int64_t groups,
                                      double eps, Real* weight, Real* bias, int threads) {
  const LayerKernels<Real>& simd = layer_kernels<Real>();
  const int64_t items = shape[0] * groups;
  const int64_t channels = shape[1] / groups;
  const int64_t size = channels * shape[2];
  each_item(items, threads_for_items(items, items * size, threads), [&](int, int64_t i) {
    simd.group_norm(grad + i * size, x + i * size, channels, shape[2], eps, weight + i * channels,
                    bias + i * channels);
  });
}

template <class Real>
void LayerGradients<Real>::grams(const Real* x, const std::array<int64_t, 3>& shape, Real* out,
                                 int threads) {
  const LayerKernels<Real>& simd = layer_kernels<Real>();
  const int64_t positions = shape[1];
  std::vector<std::array<int64_t, 2>> blocks;
  for (int64_t row = 0; row < positions; row += kGramBlock) {
    for (int64_t column = 0; column <= row; column += kGramBlock) blocks.push_back({row, column});
  }
  const auto count = int64_t(blocks.size());
  const int64_t size = positions * shape[2];
  threads = threads_for_items(shape[0] * count, shape[0] * size, threads);
  each_item(shape[0] * count, threads, [&](int, int64_t item) {
    const int64_t b = item / count;
    const auto [row, column] = blocks[size_t(item % count)];
    simd.gram_block(x + b * size, positions, shape[2], row, column,
                    out + b * positions * positions);
  });
}

template <class Real>
void LayerGradients<Real>::clip(const std::vector<OuterProducts<Real>>& terms,
                                const Clipping& clipping, int threads) {
  const Clipper<Real> clipper(terms, clipping);
  threads = threads_for(clipping.examples * clipper.reads, threads);
  if (clipper.sum_size <= kSmallSums) {
    clipper.by_examples(threads);
  } else {
    clipper.by_terms(threads);
  }
}

template struct LayerGradients<float>;
template struct LayerGradients<double>;

}  // namespace lsops::cpu
