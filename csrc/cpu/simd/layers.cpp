// One instruction set's table of the kernels behind one-pass clipping.
#include "cpu/simd/convolution.h"
#include "cpu/simd/gram.h"
#include "cpu/simd/normalization.h"
#include "cpu/simd/outer.h"

namespace lsops::cpu::LSOPS_ISA {

template <class Real>
constexpr LayerKernels<Real> kTypedLayers{
    kLanes<Real>,     to_lanes<Real>,        from_lanes<Real>, correlate<Real>,
    layer_norm<Real>, group_norm<Real>,      gram_block<Real>, sum_of_squares<Real>,
    add_outer<Real>,  add_sparse_outer<Real>};

extern const Layers kLayers{kTypedLayers<float>, kTypedLayers<double>};

}  // namespace lsops::cpu::LSOPS_ISA
