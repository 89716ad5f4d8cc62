#include "cpu/layers.h"

#include <algorithm>

#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

namespace lsops::cpu {
namespace {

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
  // On a large image all filters share each band of the input. On a small one, a few at a time keep
  // their sums in the cache.
  const int64_t at_once = places * simd.lanes * int64_t{sizeof(Real)} > 8192 ? filters : 6;
  const Workspace<Real> sums(at_once * taps * simd.lanes, threads);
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
    for (int64_t f = 0; f < count; f += at_once) {
      const int64_t some = std::min(at_once, count - f);
      simd.correlate(lanes, input.get(thread), grads.get(thread) + f * places * simd.lanes, some,
                     sums.get(thread));
      simd.from_lanes(sums.get(thread), some * taps, used, all * taps, out + (filter + f) * taps);
    }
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
void LayerGradients<Real>::row_products(const Real* x, const Real* matrix, int64_t rows,
                                        int64_t points, Real* out, int threads) {
  constexpr int64_t kSlack =
      int64_t{2} * kMaxLanes;  // that the kernel reads and writes past an end
  constexpr int64_t kTile = 2048;
  const int64_t pitch = ceil_div(points, kSlack) * kSlack;
  const Workspace<Real> padded(points * pitch);
  std::fill_n(padded.get(), points * pitch, Real{0});
  for (int64_t j = 0; j < points; ++j) {
    std::copy_n(matrix + j * points, points, padded.get() + j * pitch);
  }
  const int64_t size = rows * points;
  const int64_t tile = ceil_div(kTile, 4 * points) * 4 * points;
  const int64_t items = ceil_div(size, tile);
  threads = threads_for_items(items, size, threads);
  const Workspace<Real> scratch(tile + kSlack, threads);
  const TypedKernels<Real>& simd = typed<Real>(kernels());
  each_item(items, threads, [&](int thread, int64_t item) {
    const int64_t first = item * tile;
    const int64_t count = std::min(tile, size - first);
    Prefetch ahead{};
    ahead.set(0, x, kDTypeOf<Real>, first + count);
    ahead.set(1, out, kDTypeOf<Real>, first);
    simd.dense({padded.get(), pitch}, points, x + first, count, scratch.get(thread), ahead);
    std::copy_n(scratch.get(thread), count, out + first);
  });
}

template struct LayerGradients<float>;
template struct LayerGradients<double>;

}  // namespace lsops::cpu
