// One instruction set's table of kernels.
#include "cpu/simd/biquad.h"
#include "cpu/simd/channels.h"
#include "cpu/simd/circulant.h"
#include "cpu/simd/clip.h"
#include "cpu/simd/copy.h"
#include "cpu/simd/dense.h"
#include "cpu/simd/fft.h"
#include "cpu/simd/noise.h"
#include "cpu/simd/sweep.h"
#include "cpu/simd/update.h"

namespace lsops::cpu::LSOPS_ISA {

template <class Real>
constexpr TypedKernels<Real> kTyped{kLanes<Real>,
                                    load<Real>,
                                    store<Real>,
                                    load_columns<Real>,
                                    store_columns<Real>,
                                    order_channels<Real>,
                                    channels_last<Real>,
                                    average<Real, false>,
                                    average<Real, true>,
                                    sweep<Real>,
                                    sweep_rings<Real>,
                                    sweep_columns<Real, Real>,
                                    sweep_columns<Real, const Real*>,
                                    fft_filter<Real>,
                                    circulant<Real>,
                                    dense<Real>,
                                    biquad<Real>,
                                    add_noise<Real>,
                                    WithRules<EveryUpdate, Real>::kKernels,
                                    add_and_measure<Real>};

extern const Layers kLayers;
extern const WhittakerKernels kWhittaker;
extern const Kernels kKernels{kTyped<float>,
                              kTyped<double>,
                              change_precision<float, double>,
                              change_precision<double, float>,
                              keystream,
                              &kLayers,
                              &kWhittaker};

}  // namespace lsops::cpu::LSOPS_ISA
