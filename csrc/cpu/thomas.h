// The order-1 smoother: Thomas's two sweeps with one constant pivot a,
//   A^-1 = (1 - a)^2 (I - a S)^-1 (I - a S^T)^-1.
// A sweep enters a tile with the a-weighted average of all that lies before it. Going round the
// ring once more multiplies that by a^n, which gives the Sherman-Morrison factor 1 / (1 - a^n).
#pragma once

#include <limits>

#include "common/filter.h"
#include "cpu/dispatch.h"
#include "cpu/pass.h"

namespace lsops::cpu {

// From here on a float32 recurrence is too long to stay accurate, and runs in float64.
template <class Real>
bool needs_float64(double sigma) {
  return std::is_same_v<Real, float> && sigma > 1000;
}

template <class Real, class Math = Real>
class Thomas {
 public:
  using Edge = double;

  Thomas(const Kernels& all, double sigma, int64_t longest, int64_t tile_length)
      : all_(all),
        math_(typed<Math>(all)),
        tile_length_(tile_length),
        capacity_(ceil_div(longest_tile(longest, tile_length), kMaxLanes) * kMaxLanes) {
    // Everything derives from the rounded pivot, so that a constant stays constant.
    const double a = std::max(Math(pivot(sigma)), std::numeric_limits<Math>::min());
    log_pivot_ = std::log(a);
    plan_.power[0] = 1;
    for (int k = 1; k <= math_.lanes; ++k) plan_.power[k] = plan_.power[k - 1] * a;
    // Rounded once, since its error grows with the length of the recurrence.
    plan_.power[math_.lanes] = std::pow(a, math_.lanes);
    const double span = std::min(lsops::reach(sigma, 1, kDTypeOf<Real>), double(longest));
    plan_.reach = ceil_div(int64_t(span), math_.lanes) * math_.lanes;
  }

  int64_t tile_length() const { return tile_length_; }
  int64_t reach() const { return plan_.reach; }
  int64_t edge_size() const { return 1; }
  int64_t scratch_size() const { return (kWidens ? 4 : 1) * capacity_; }

  void take(End end, Panel<const Real> x, int64_t count, int64_t width, const Edges<Edge>& edges,
            Real* scratch) const {
    const auto average = end == End::head ? math_.head_average : math_.tail_average;
    for (int64_t line = 0; line < width; ++line) {
      *edges.at(end, line) =
          average(plan_, widened(x.data + line * x.pitch, count, scratch), count);
    }
  }

  // Extends each average from its own tile to the whole ring behind it.
  void link(const Edges<Edge>& edges, const Tile& first) const {
    if (plan_.reach < first.count) return;
    const int64_t last = first.siblings - 1;
    const double decay = std::exp(log_pivot_ * double(first.count));
    const double last_decay = std::exp(log_pivot_ * double(first.size - last * first.count));
    double left = 0;
    double right = 0;
    for (const bool keep : {false, true}) {
      left *= closing(first.size);
      right *= closing(first.size);
      for (int64_t up = 0, down = last; up <= last; ++up, --down) {
        left = *edges.tail(up) + left * (up == last ? last_decay : decay);
        right = *edges.head(down) + right * (down == last ? last_decay : decay);
        if (!keep) continue;
        *edges.tail(up) = left;
        *edges.head(down) = right;
      }
    }
  }

  Panel<const Real> apply(const Job<Real, Edge>& job) const {
    Math* wide = reinterpret_cast<Math*>(job.scratch);
    Math* scratch = wide + (kWidens ? capacity_ : 0);
    const double close = job.whole() ? closing(job.count) : 1;
    if constexpr (!kWidens) {
      if (job.whole()) {
        math_.sweep_rings(plan_, job.in, job.count, job.width, close, scratch, job.out,
                          job.prefetch);
        return {job.out.data, job.out.pitch};
      }
    }
    for (int64_t line = 0; line < job.width; ++line) {
      const Math* in = widened(job.source(line), job.count, job.scratch);
      Math* out = kWidens ? wide : reinterpret_cast<Math*>(job.target(line));
      if (job.whole()) {
        math_.sweep_rings(plan_, {in, 0}, job.count, 1, close, scratch, {out, 0}, job.prefetch);
      } else {
        math_.sweep(plan_, in, job.count, *job.left.tail(line), *job.right.head(line), scratch, out,
                    job.prefetch);
      }
      if constexpr (kWidens) all_.narrow(out, job.count, job.target(line));
    }
    return {job.out.data, job.out.pitch};
  }

 protected:
  double closing(int64_t size) const {
    return size > plan_.reach ? 1 : -1 / std::expm1(log_pivot_ * double(size));
  }
  const TypedKernels<Math>& math() const { return math_; }
  double a() const { return plan_.power[1]; }
  int64_t capacity() const { return capacity_; }

 private:
  static constexpr bool kWidens = !std::is_same_v<Real, Math>;

  const Math* widened(const Real* x, int64_t count, Real* scratch) const {
    if constexpr (kWidens) {
      all_.widen(x, count, reinterpret_cast<Math*>(scratch));
      return reinterpret_cast<Math*>(scratch);
    } else {
      return x;
    }
  }

  const Kernels& all_;
  const TypedKernels<Math>& math_;
  int64_t tile_length_, capacity_;
  double log_pivot_;
  SweepPlan plan_{};
};

// The same for lines that lie side by side, each in a lane of its own, so that nothing is
// transposed. Here a panel's pitch is the distance along a line.
template <class Real>
class ColumnThomas : public Thomas<Real> {
 public:
  ColumnThomas(const Kernels& all, double sigma, int64_t size, int64_t tile_length, int64_t width)
      : Thomas<Real>(all, sigma, size, tile_length), width_(width) {}

  int64_t scratch_size() const { return (this->capacity() + 2) * width_; }

  void take(End end, Panel<const Real> x, int64_t count, int64_t width, const Edges<double>& edges,
            Real* scratch) const {
    average(end, x, count, width, scratch);
    for (int64_t line = 0; line < width; ++line) *edges.at(end, line) = scratch[line];
  }

  Panel<const Real> apply(const Job<Real, double>& job) const {
    Real* left = job.scratch;
    Real* right = left + width_;
    const Panel<Real> y{right + width_, job.width};
    double close = 1;
    if (job.whole()) {
      average(End::tail, job.in, job.count, job.width, left);
      average(End::head, job.in, job.count, job.width, right);
      close = this->closing(job.count);
    } else {
      for (int64_t line = 0; line < job.width; ++line) {
        left[line] = Real(*job.left.tail(line));
        right[line] = Real(*job.right.head(line));
      }
    }
    const double a = this->a();
    for (int64_t line = 0; line < job.width; ++line) left[line] *= Real(close);
    this->math().sweep_columns(Real(a), job.in, job.count, job.width, left, y);
    for (int64_t line = 0; line < job.width; ++line) {
      right[line] = Real(a / (1 + a)) * left[line] + Real(close / (1 + a)) * right[line];
    }
    this->math().sweep_columns(Real(a), reversed<const Real>({y.data, y.pitch}, job.count),
                               job.count, job.width, right, reversed(job.out, job.count));
    return {job.out.data, job.out.pitch};
  }

 private:
  template <class Value>
  static Panel<Value> reversed(Panel<Value> x, int64_t count) {
    return {x.data + (count - 1) * x.pitch, -x.pitch};
  }

  void average(End end, Panel<const Real> x, int64_t count, int64_t width, Real* result) const {
    const int64_t span = std::min(count, this->reach());
    const Panel<const Real> tail{x.data + (count - span) * x.pitch, x.pitch};
    std::fill_n(result, width, Real(0));
    this->math().sweep_columns(Real(this->a()), end == End::head ? reversed(x, span) : tail, span,
                               width, result, {result, 0});
  }

  int64_t width_;
};

}  // namespace lsops::cpu
