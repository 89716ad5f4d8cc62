// Clips and sums gradients that are one outer product for each example. Every array is contiguous,
// with the examples on its first axis. The bits do not depend on the thread count.
#pragma once

#include <cstdint>
#include <vector>

namespace lsops::cpu {

constexpr int64_t kLargestGroup = 16;

// Example b's gradient is the outer product of left[b] and right[b]. Without `left` it is right[b].
template <class Real>
struct OuterProducts {
  const Real* left;
  int64_t height;
  const Real* right;
  int64_t width;
  Real* sum;  // null if the term only counts towards the norm
};

// factors[b] = scale clip_factor(scale norm), where the squared norm is that of the terms,
// plus others[b].
// Each `group` consecutive examples are clipped as their sum, which has the first one's `others`.
struct Clipping {
  int64_t examples;
  int64_t group;         // divides `examples`, and is at most kLargestGroup
  const double* others;  // may be null
  double bound, scale;
  bool accumulate, automatic;
  double* factors;
  double* norms;  // if not null, gets scale norm
};

// Finds each example's factor, and adds the examples times it to the terms that have a sum. An
// example whose norm is not finite gets the factor zero, and is left out.
template <class Real>
void clip_outer(const std::vector<OuterProducts<Real>>& terms, const Clipping& clipping,
                int threads);

}  // namespace lsops::cpu
