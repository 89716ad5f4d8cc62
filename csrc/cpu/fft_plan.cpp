#include "cpu/fft_plan.h"

#include "common/backend.h"
#include "common/filter.h"

namespace lsops {

// At least half of a block must be more than halo.
bool backend::fft_fits(double sigma, int order, DType dtype) {
  return 4 * reach(sigma, order, dtype) <= double(cpu::kLargestBlock);
}

namespace cpu {
namespace {

int64_t reverse_bits(int64_t index, int64_t block) {
  int64_t reversed = 0;
  for (int64_t bit = 1; bit < block; bit *= 2, index /= 2) reversed = 2 * reversed + index % 2;
  return reversed;
}

template <class Real>
FftPlan<Real> make_plan(const Filter& filter, int64_t block, int lanes) {
  const std::vector<Real> zeros(size_t(block), 0);
  FftPlan<Real> plan{filter, lanes, zeros, zeros, zeros};
  for (int64_t span = 1; span < block; span *= 2) {
    for (int64_t j = 0; j < span; ++j) {
      const double angle = -kPi * double(j) / double(span);
      plan.cos[span + j] = Real(std::cos(angle));
      plan.sin[span + j] = Real(std::sin(angle));
    }
  }
  const int64_t square = int64_t{lanes} * lanes;
  for (int64_t i = 0; i < block; ++i) {
    const int64_t transposed = i - i % square + i % lanes * lanes + i % square / lanes;
    plan.spectrum[transposed] =
        Real(inverse_eigenvalue(filter.sigma, filter.order, reverse_bits(i, block), block));
  }
  return plan;
}

}  // namespace

template <class Real>
std::shared_ptr<const FftPlan<Real>> fft_plan(const Filter& filter, int64_t block, int lanes) {
  thread_local std::shared_ptr<const FftPlan<Real>> last;
  if (!last || last->filter.sigma != filter.sigma || last->filter.order != filter.order ||
      last->lanes != lanes || last->tables().size != block) {
    last = std::make_shared<FftPlan<Real>>(make_plan<Real>(filter, block, lanes));
  }
  return last;
}

template std::shared_ptr<const FftPlan<float>> fft_plan(const Filter&, int64_t, int);
template std::shared_ptr<const FftPlan<double>> fft_plan(const Filter&, int64_t, int);

}  // namespace cpu
}  // namespace lsops
