// The vector kernels of the Whittaker smoother.
#pragma once

#include "common/whittaker_work.h"

namespace lsops::cpu {

// For one order, and a group of lines that lie in the lanes of a vector.
struct WhittakerKernel {
  int lanes;
  int64_t (*scratch_bytes)(int64_t size);
  // Solves the lines from `first` on, as many as it has lanes or as are left.
  void (*solve)(const WhittakerWork& work, int64_t first, void* scratch);
};

// By order, from 1.
struct WhittakerKernels {
  WhittakerKernel many[WhittakerWork::kMaxOrder];
  WhittakerKernel one[WhittakerWork::kMaxOrder];
};

}  // namespace lsops::cpu
