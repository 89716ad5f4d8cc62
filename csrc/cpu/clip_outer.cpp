#include "cpu/clip_outer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "common/rules.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

namespace lsops::cpu {
namespace {

constexpr double kTolerance = 1e-3;  // the share of a squared norm that its error may be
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

  // Squares that underflow are counted as the smallest normal number.
  static double floor_of(int64_t count) {
    return double(count) * double{std::numeric_limits<Real>::min()};
  }

  double squared_norm(int64_t b) const {
    const auto squares = [&](const Real* rows, int64_t count) {
      return simd.sum_of_squares(rows + b * count, count) + floor_of(count);
    };
    double total = 0;
    for (const auto& term : terms) {
      total += squares(term.right, term.width) *
               (term.left == nullptr ? 1 : squares(term.left, term.height));
    }
    return total;
  }

  // From Gram matrices. Where the examples cancel, it is raised by what rounding may have taken.
  double squared_norm_of_group(int64_t first) const {
    const int64_t size = clipping.group;
    std::array<Real, kLargestGroup * kLargestGroup> lefts, rights;
    double total = 0;
    double error = 0;
    for (const auto& term : terms) {
      if (term.height == 0 || term.width == 0) continue;
      simd.gram_block(term.right + first * term.width, size, term.width, 0, 0, rights.data());
      if (term.left == nullptr) {
        std::fill_n(lefts.begin(), size * size, Real{1});
      } else {
        simd.gram_block(term.left + first * term.height, size, term.height, 0, 0, lefts.data());
      }
      double spread = 0;
      for (int64_t i = 0; i < size * size; ++i) total += double{lefts[i]} * double{rights[i]};
      for (int64_t i = 0; i < size * size; i += size + 1) {
        spread += std::sqrt(double{lefts[i]} * double{rights[i]});
        total +=
            double(size) * (floor_of(term.height) * rights[i] + floor_of(term.width) * lefts[i]);
      }
      error += spread * spread * 2 * double{std::numeric_limits<Real>::epsilon()} *
               (std::sqrt(double(term.height)) + std::sqrt(double(term.width)));
    }
    total = std::max(total, 0.0);  // which keeps a NaN
    return std::max(total, total * (1 - kTolerance) + error);
  }

  void find_factors(int64_t first, int64_t last) const {
    for (int64_t b = first; b < last; b += clipping.group) {
      const double total = (clipping.others == nullptr ? 0 : clipping.others[b]) +
                           (clipping.group == 1 ? squared_norm(b) : squared_norm_of_group(b));
      const double norm = clipping.scale * std::sqrt(total);
      if (clipping.norms != nullptr) std::fill_n(clipping.norms + b, clipping.group, norm);
      double factor = clipping.scale * clip_factor(norm, clipping.bound, clipping.automatic);
      factor = std::is_same_v<Real, float> && narrow_factor(factor) == 0 ? 0 : factor;
      std::fill_n(clipping.factors + b, clipping.group, factor);
      std::fill_n(weights.get() + b, clipping.group, Real(factor));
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
    const int64_t group = clipping.group;
    const int64_t at_once = kAtOnce / group * group;
    const int64_t shares = std::clamp<int64_t>(clipping.examples / (4 * kAtOnce), 1, 4);
    const Workspace<Real> partial(sum_size, int(shares));
    each_item(shares, int(std::min<int64_t>(threads, shares)), [&](int, int64_t share) {
      std::fill_n(partial.get(int(share)), sum_size, Real{0});
      const int64_t end = groups * (share + 1) / shares * group;
      for (int64_t first = groups * share / shares * group; first < end; first += at_once) {
        const int64_t last = std::min(first + at_once, end);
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
    each_item(groups, threads,
              [&](int, int64_t g) { find_factors(g * clipping.group, (g + 1) * clipping.group); });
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
  int64_t groups = clipping.examples / clipping.group;
  int64_t reads = 0;  // for each example
  int64_t sum_size = 0;
};

}  // namespace

template <class Real>
void clip_outer(const std::vector<OuterProducts<Real>>& terms, const Clipping& clipping,
                int threads) {
  const Clipper<Real> clipper(terms, clipping);
  threads = threads_for(clipping.examples * clipper.reads, threads);
  if (clipper.sum_size <= kSmallSums) {
    clipper.by_examples(threads);
  } else {
    clipper.by_terms(threads);
  }
}

template void clip_outer(const std::vector<OuterProducts<float>>&, const Clipping&, int);
template void clip_outer(const std::vector<OuterProducts<double>>&, const Clipping&, int);

}  // namespace lsops::cpu
