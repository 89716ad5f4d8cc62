// The tables of the block FFT.
#pragma once

#include <memory>
#include <vector>

#include "common/work.h"
#include "cpu/kernels.h"

namespace lsops::cpu {

constexpr int64_t kLargestBlock = 1 << 15;

template <class Real>
struct FftPlan {
  Filter filter;
  int lanes;
  std::vector<Real> cos, sin, spectrum;

  FftTables<Real> tables() const {
    return {int64_t(cos.size()), cos.data(), sin.data(), spectrum.data()};
  }
};

// Each calling thread remembers its last plan.
template <class Real>
std::shared_ptr<const FftPlan<Real>> fft_plan(const Filter& filter, int64_t block, int lanes);

}  // namespace lsops::cpu
