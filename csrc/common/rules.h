// The clipping and update rules, for one value or a vector of them.
#pragma once

#include "common/types.h"

namespace lsops {

// Opacus's min(1, bound / (norm + 1e-6)), or automatic clipping's bound / (norm + 0.01). Both are 0
// for a norm that is NaN or infinite.
LSOPS_INLINE double clip_factor(double norm, double bound, bool automatic) {
  const double factor = bound / (norm + (automatic ? 0.01 : 1e-6));
  if (factor >= 1 && !automatic) return 1;
  return factor > 0 ? factor : 0;
}

// The factor in float32. A denormal could round up by a large part of itself, so it becomes 0.
LSOPS_INLINE float narrow_factor(double factor) { return factor < 0x1p-126 ? 0.F : float(factor); }

// An update rule is a type that holds an optimizer's numbers, and is listed in WithRules. The back
// ends build one sink for each, so none pays for another's registers. A rule has:
//   states()                     how many state tensors each parameter has,
//   kFewestStates, kMostStates   and the range of that number
//   Update<Real>(rule)           its numbers in the math type, with
//     start(progress)            which readies it for one parameter, and
//     apply<states, Math>(grad, param, state)   for one value or a vector; Math::root(value) is
//                                               the square root.
constexpr int kMaxStates = 3;

// How far one parameter has come.
struct Progress {
  double correction[2];  // Adam's 1 / (1 - beta1^step) and 1 / sqrt(1 - beta2^step)
  bool fresh;            // its state holds nothing yet, and is written without being read
};

// torch.optim.SGD. Its state is the momentum buffer.
struct SgdRule {
  double lr = 0, momentum = 0, dampening = 0, weight_decay = 0;
  bool nesterov = false;

  static constexpr int kFewestStates = 0, kMostStates = 1;
  LSOPS_INLINE int states() const { return momentum != 0 ? 1 : 0; }

  template <class Real>
  class Update {
   public:
    LSOPS_INLINE explicit Update(const SgdRule& rule)
        : lr_(Real(rule.lr)),
          momentum_(Real(rule.momentum)),
          undamped_(Real(1 - rule.dampening)),
          weight_decay_(Real(rule.weight_decay)),
          nesterov_(rule.nesterov) {}

    LSOPS_INLINE void start(const Progress& progress) { fresh_ = progress.fresh; }

    template <int kStates, class Math, class Value>
    LSOPS_INLINE void apply(Value grad, Value& param, [[maybe_unused]] Value* state) const {
      if (weight_decay_ != 0) grad += weight_decay_ * param;
      if constexpr (kStates == 1) {
        Value& buffer = state[0];
        buffer = fresh_ ? grad : momentum_ * buffer + undamped_ * grad;
        grad = nesterov_ ? grad + momentum_ * buffer : buffer;
      }
      param -= lr_ * grad;
    }

   private:
    Real lr_, momentum_, undamped_, weight_decay_;
    bool nesterov_, fresh_ = false;
  };
};

// torch.optim.Adam, and AdamW if `decoupled`. Its state is exp_avg, exp_avg_sq and, with
// `amsgrad`, max_exp_avg_sq. It is never fresh.
struct AdamRule {
  double lr = 0, beta1 = 0, beta2 = 0, eps = 0, weight_decay = 0;
  bool decoupled = false, amsgrad = false;

  static constexpr int kFewestStates = 2, kMostStates = 3;
  LSOPS_INLINE int states() const { return amsgrad ? 3 : 2; }

  template <class Real>
  class Update {
   public:
    LSOPS_INLINE explicit Update(const AdamRule& rule)
        : lr_(rule.lr),
          beta1_(Real(rule.beta1)),
          rest1_(Real(1 - rule.beta1)),
          beta2_(Real(rule.beta2)),
          rest2_(Real(1 - rule.beta2)),
          eps_(Real(rule.eps)),
          weight_decay_(Real(rule.decoupled ? 0 : rule.weight_decay)),
          shrink_(Real(rule.decoupled ? 1 - rule.lr * rule.weight_decay : 1)) {}

    LSOPS_INLINE void start(const Progress& progress) {
      step_size_ = Real(lr_ * progress.correction[0]);
      root_correction_ = Real(progress.correction[1]);
    }

    template <int kStates, class Math, class Value>
    LSOPS_INLINE void apply(Value grad, Value& param, Value* state) const {
      if (weight_decay_ != 0) grad += weight_decay_ * param;
      state[0] = beta1_ * state[0] + rest1_ * grad;
      state[1] = beta2_ * state[1] + rest2_ * grad * grad;
      // In this order a NaN reaches the maximum, as in torch.
      if constexpr (kStates == 3) state[2] = state[2] > state[1] ? state[2] : state[1];
      const Value spread = Math::root(state[kStates - 1]) * root_correction_ + eps_;
      param = shrink_ * param - step_size_ * state[0] / spread;
    }

   private:
    double lr_;
    Real beta1_, rest1_, beta2_, rest2_, eps_, weight_decay_, shrink_;
    Real step_size_ = 0, root_correction_ = 0;
  };
};

// List<First..., every update rule>
template <template <class...> class List, class... First>
using WithRules = List<First..., SgdRule, AdamRule>;

}  // namespace lsops
