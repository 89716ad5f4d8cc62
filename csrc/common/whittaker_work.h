// The description of a Whittaker solve, (W + sigma D^T D) z = b along each line.
#pragma once

#include "common/types.h"

namespace lsops {

// An (outer, size, inner) array. Its strides count elements, and may be 0.
template <class Item>
struct Lines {
  Item* data;
  int64_t outer_stride, step, inner_stride;

  LSOPS_INLINE Item* start(int64_t line, int64_t inner) const {
    return data + line / inner * outer_stride + line % inner * inner_stride;
  }
};

// The values are unchecked. A line is filled with NaN if it has a weight or a sigma outside
// [0, kLargest], or too few points to decide it. Nothing overlaps `out`.
struct WhittakerWork {
  static constexpr int kMaxOrder = 3;
  // A weight or a sigma above kLargest is refused, and one below kSmallest cannot decide a line. So
  // no ratio of two weights that matter leaves the range of a double.
  static constexpr double kLargest = 1e100;
  static constexpr double kSmallest = 1e-100;

  Lines<const double> y, weights, sigmas;  // a line's sigma is its first
  Lines<double> out;
  int64_t lines, size, inner;  // none is 0
  int order;
  bool premultiplied;  // b is y as it stands. Otherwise b is W y, and a NaN in y has weight 0
};

}  // namespace lsops
