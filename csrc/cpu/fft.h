// The smoother of any order: overlap-save on power-of-two blocks.
//
// The response to a spike is below rounding past its reach, so the circular convolution of a block
// is exact except in a halo of that width at each end. The filter is real and symmetric, so two
// blocks of one line ride in one complex transform.
#pragma once

#include "common/filter.h"
#include "cpu/dispatch.h"
#include "cpu/fft_plan.h"
#include "cpu/pass.h"

namespace lsops::cpu {

template <class Real>
class BlockFft {
 public:
  using Edge = Real;

  BlockFft(const Kernels& all, const Filter& filter, int64_t longest, int64_t tile_length)
      : math_(typed<Real>(all)),
        halo_(ceil_div(int64_t(lsops::reach(filter.sigma, filter.order, kDTypeOf<Real>)),
                       math_.lanes) *
              math_.lanes),
        block_(block_size(longest)),
        step_(block_ - 2 * halo_),
        tile_length_(std::max<int64_t>(tile_length / (2 * step_), 1) * 2 * step_),
        capacity_(padded(longest_tile(longest, tile_length_))),
        plan_(fft_plan<Real>(filter, block_, math_.lanes)) {}

  int64_t tile_length() const { return tile_length_; }
  int64_t reach() const { return halo_; }
  int64_t edge_size() const { return halo_; }
  int64_t scratch_size() const { return 2 * block_ + kMaxLanes + capacity_; }

  void take(End end, Panel<const Real> x, int64_t count, int64_t width, const Edges<Edge>& edges,
            Real* /*scratch*/) const {
    for (int64_t line = 0; line < width; ++line) {
      std::copy_n(x.data + line * x.pitch, count, edges.at(end, line));
    }
  }

  void link(const Edges<Edge>& /*edges*/, const Tile& /*first*/) const {}

  Panel<const Real> apply(const Job<Real, Edge>& job) const {
    Real* re = job.scratch;
    Real* im = re + block_ + kMaxLanes;  // off by a line, so that the two share no cache set
    Real* extended = im + block_;
    const FftTables<Real> tables = plan_->tables();
    for (int64_t line = 0; line < job.width; ++line) {
      extend(job, line, extended);
      Real* out = job.target(line);
      for (int64_t at = 0; at < job.count; at += 2 * step_) {
        math_.fft_filter(tables, extended + at, extended + at + step_, re, im);
        const int64_t rest = job.count - at;
        std::copy_n(re + halo_, std::min(rest, step_), out + at);
        if (rest > step_) std::copy_n(im + halo_, std::min(rest - step_, step_), out + at + step_);
      }
    }
    return {job.out.data, job.out.pitch};
  }

 private:
  // Large enough that halos are an eighth of it, or that a pair covers the longest line.
  int64_t block_size(int64_t longest) const {
    const int64_t enough = std::min({16 * halo_, 2 * halo_ + ceil_div(longest, 2), kLargestBlock});
    int64_t block = int64_t{math_.lanes} * math_.lanes;
    while (block < enough) block *= 2;
    return block;
  }

  int64_t padded(int64_t count) const { return ceil_div(count, 2 * step_) * 2 * step_ + 2 * halo_; }

  // The line between its halos, and zeros up to a whole pair of blocks.
  void extend(const Job<Real, Edge>& job, int64_t line, Real* extended) const {
    Real* begin = extended + halo_;
    Real* end = std::copy_n(job.source(line), job.count, begin);
    if (job.whole()) {
      for (int64_t done = 0; done < halo_; done += job.count) {
        const int64_t part = std::min(job.count, halo_ - done);
        std::copy_n(end - part, part, begin - done - part);
        std::copy_n(begin, part, end + done);
      }
    } else {
      std::copy_n(job.left.tail(line), halo_, extended);
      std::copy_n(job.right.head(line), halo_, end);
    }
    std::fill(end + halo_, extended + padded(job.count), Real(0));
  }

  const TypedKernels<Real>& math_;
  int64_t halo_, block_, step_, tile_length_, capacity_;
  std::shared_ptr<const FftPlan<Real>> plan_;
};

}  // namespace lsops::cpu
