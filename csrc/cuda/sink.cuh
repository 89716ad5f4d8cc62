// Where a thread's smoothed values go. `where` is the Packs that they belong at.
#pragma once

#include "common/rules.h"
#include "cuda/kernels.h"
#include "cuda/memory.cuh"

namespace lsops::cuda {

// A solve's sink. Its kernels need fewer registers than those that can also update.
struct Store {
  template <class Where, class Real, int kCount>
  LSOPS_DEVICE_INLINE void operator()(const Ring& ring, const Where& where,
                                      const Real (&values)[kCount]) const {
    where.store(ring.out, ring.out_type, values);
  }
};

// A step's sink.
template <class Real>
struct StoreOrUpdate {
  Sink sink;
  SgdUpdate<Real> update;

  explicit StoreOrUpdate(const Pass& pass) : sink(pass.sink), update(pass.rule) {}

  template <class Where, int kCount>
  LSOPS_DEVICE_INLINE void operator()(const Ring& ring, const Where& where,
                                      Real (&values)[kCount]) const {
    if (sink == Sink::sgd) {
      Real param[kCount], buffer[kCount] = {};
      where.load(ring.out, ring.out_type, param);
      if (ring.momentum != nullptr) {
        if (!ring.first_step) where.load(ring.momentum, ring.out_type, buffer);
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          update.template apply<true>(values[i], param[i], buffer[i], ring.first_step);
        }
        where.store(ring.momentum, ring.out_type, buffer);
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          update.template apply<false>(values[i], param[i], buffer[i], false);
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = param[i];
    }
    where.store(ring.out, ring.out_type, values);
  }
};

}  // namespace lsops::cuda
