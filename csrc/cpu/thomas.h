// The order-1 smoother: Thomas's two sweeps with one constant pivot a,
//   A^-1 = (1 - a)^2 (I - a S)^-1 (I - a S^T)^-1.
// A sweep enters a tile with the a-weighted average of all that lies before it. Going round the
// ring once more multiplies that by a^n, which gives the Sherman-Morrison factor 1 / (1 - a^n).
#pragma once

#include "common/filter.h"
#include "cpu/dispatch.h"
#include "cpu/pass.h"

namespace lsops::cpu {

// From here on a float32 recurrence is too long to stay accurate, and runs in float64.
constexpr double kWideSigma = 1000;

template <class Real, class Math = Real>
class Thomas {
 public:
  using Edge = double;

  Thomas(const Kernels& all, double sigma, int64_t longest, int64_t tile_length)
      : all_(all),
        math_(typed<Math>(all)),
        tile_length_(tile_length),
        capacity_(longest_tile(longest, tile_length)) {
    const double a = pivot(sigma);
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
  int64_t scratch_size() const { return capacity_ * int64_t{sizeof(Math) / sizeof(Real)}; }

  void head(const Real* x, int64_t count, Edge* edge, Real* scratch) const {
    *edge = math_.head_average(plan_, widened(x, count, scratch), count);
  }

  void tail(const Real* x, int64_t count, Edge* edge, Real* scratch) const {
    *edge = math_.tail_average(plan_, widened(x, count, scratch), count);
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
    Math* scratch = reinterpret_cast<Math*>(job.scratch);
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
      Math* out = kWidens ? scratch : reinterpret_cast<Math*>(job.target(line));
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

 private:
  static constexpr bool kWidens = !std::is_same_v<Real, Math>;

  double closing(int64_t size) const {
    return size > plan_.reach ? 1 : -1 / std::expm1(log_pivot_ * double(size));
  }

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

}  // namespace lsops::cpu
