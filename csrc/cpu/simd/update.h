// The SGD update of common/rules.h on a run of parameters.
#pragma once

#include "common/rules.h"
#include "cpu/simd/formats.h"

namespace lsops::cpu::LSOPS_ISA {

template <class Real, class Format, bool kMomentum>
void update(const SgdRule& rule, const Real* grad, Real gain, int64_t count, void* param,
            void* momentum, bool first_step) {
  const SgdUpdate<Real> sgd(rule);
  each_vector<Real>(count, [&](int64_t i, int n) LSOPS_INLINE_LAMBDA {
    Vec<Real> weight = get<Format>(param, i, n);
    Vec<Real> buffer{};
    if (kMomentum && !first_step) buffer = get<Format>(momentum, i, n);
    sgd.template apply<kMomentum>(gain * get<Native<Real>>(grad, i, n), weight, buffer, first_step);
    if (kMomentum) put<Format>(momentum, i, buffer, n);
    put<Format>(param, i, weight, n);
  });
}

template <class Real>
void sgd_update(const SgdRule& rule, const Real* grad, Real gain, int64_t count, DType dtype,
                void* param, void* momentum, bool first_step) {
  with_format<Real>(dtype, [&](auto format) {
    using Format = decltype(format);
    const auto kernel =
        momentum != nullptr ? update<Real, Format, true> : update<Real, Format, false>;
    kernel(rule, grad, gain, count, param, momentum, first_step);
  });
}

}  // namespace lsops::cpu::LSOPS_ISA
