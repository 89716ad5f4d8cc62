// The smoothers that need no edges: none at all, and the inverse matrix itself for short lines.
#pragma once

#include <array>

#include "common/filter.h"
#include "common/work.h"
#include "cpu/dispatch.h"
#include "cpu/pass.h"

namespace lsops::cpu {

template <class Real>
class Identity {
 public:
  using Edge = Real;

  explicit Identity(int64_t tile_length) : tile_length_(tile_length) {}

  int64_t tile_length() const { return tile_length_; }
  int64_t reach() const { return 0; }
  int64_t edge_size() const { return 0; }
  int64_t scratch_size() const { return 0; }
  template <class... Arguments>
  void take(const Arguments&... /*unused*/) const {}
  void link(const Edges<Edge>& /*edges*/, const Tile& /*first*/) const {}
  Panel<const Real> apply(const Job<Real, Edge>& job) const { return job.in; }

 private:
  int64_t tile_length_;
};

// For lines that all have one length, of at most kShortLine. A tile holds at most `capacity`
// values.
template <class Real>
class Circulant : public Identity<Real> {
 public:
  Circulant(const Kernels& all, const Filter& filter, int64_t size, int64_t capacity)
      : Identity<Real>(size), math_(typed<Real>(all)), capacity_(capacity) {
    std::array<double, kShortLine> spectrum{};
    std::array<double, kShortLine> cosine{};
    for (int64_t k = 0; k < size; ++k) {
      spectrum[k] = inverse_eigenvalue(filter.sigma, filter.order, k, size);
      cosine[k] = std::cos(2 * kPi * double(std::min(k, size - k)) / double(size));
    }
    for (int64_t i = 0; i < size; ++i) {
      double sum = 0;
      for (int64_t k = 0, phase = 0; k < size; ++k, phase += phase + i < size ? i : i - size) {
        sum += spectrum[k] * cosine[phase];
      }
      response_[i] = response_[size + i] = Real(sum / double(size));
    }
  }

  int64_t reach() const { return this->tile_length(); }
  int64_t scratch_size() const { return capacity_ + kMaxLanes; }

  Panel<const Real> apply(const Job<Real, Real>& job) const {
    math_.circulant(response_.data(), job.in, job.count, job.width, job.scratch);
    return {job.scratch, job.count};
  }

 private:
  const TypedKernels<Real>& math_;
  int64_t capacity_;
  std::array<Real, 2 * kShortLine + kMaxLanes> response_{};
};

}  // namespace lsops::cpu
