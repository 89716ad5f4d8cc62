// Chooses the instruction set.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "cpu/kernels.h"

namespace lsops::cpu {

// Takes the one that the environment variable LSOPS_ISA names, or else the widest on this CPU.
void choose_instruction_set();
void use_instruction_set(const std::string& name);
std::string instruction_set();
// Those that this build has and this CPU runs.
std::vector<std::string> instruction_sets();

const Kernels& kernels();

template <class Real>
const TypedKernels<Real>& typed(const Kernels& all) {
  if constexpr (std::is_same_v<Real, float>) {
    return all.f32;
  } else {
    return all.f64;
  }
}

template <class Real>
const LayerKernels<Real>& layer_kernels() {
  if constexpr (std::is_same_v<Real, float>) {
    return kernels().layers->f32;
  } else {
    return kernels().layers->f64;
  }
}

template <class Real>
constexpr DType kDTypeOf = std::is_same_v<Real, float> ? DType::float32 : DType::float64;

}  // namespace lsops::cpu
