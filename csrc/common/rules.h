// The clipping and update rules, for one value or a vector of them.
#pragma once

#include "common/types.h"

namespace lsops {

// Opacus's min(1, bound / (norm + 1e-6)), and 0 for a norm that is NaN or infinite.
LSOPS_INLINE double clip_factor(double norm, double bound) {
  const double factor = bound / (norm + 1e-6);
  if (factor >= 1) return 1;
  return factor > 0 ? factor : 0;
}

// The factor in float32. A denormal could round up by a large part of itself, so it becomes 0.
LSOPS_INLINE float narrow_factor(double factor) { return factor < 0x1p-126 ? 0.F : float(factor); }

// torch.optim.SGD's update, with its numbers in the math type.
template <class Real>
struct SgdUpdate {
  Real lr, momentum, undamped, weight_decay;
  bool nesterov;

  LSOPS_INLINE explicit SgdUpdate(const SgdRule& rule)
      : lr(Real(rule.lr)),
        momentum(Real(rule.momentum)),
        undamped(Real(1 - rule.dampening)),
        weight_decay(Real(rule.weight_decay)),
        nesterov(rule.nesterov) {}

  template <bool kMomentum, class Value>
  LSOPS_INLINE void apply(Value grad, Value& param, Value& buffer, bool first_step) const {
    if (weight_decay != 0) grad += weight_decay * param;
    if constexpr (kMomentum) {
      buffer = first_step ? grad : momentum * buffer + undamped * grad;
      grad = nesterov ? grad + momentum * buffer : buffer;
    }
    param -= lr * grad;
  }
};

}  // namespace lsops
