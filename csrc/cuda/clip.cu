// sum (+)= the sum over b of clip_factor(|g[b]|) g[b], in three launches that read g twice:
// partial norms, factors, and the weighted sum. Every sum has a fixed order, and only sums of a few
// terms are made in float32.
#include <cfloat>

#include "common/rules.h"
#include "cuda/device_guard.cuh"
#include "cuda/list.cuh"
#include "cuda/memory.cuh"

namespace lsops::cuda {
namespace {

constexpr int kInFlight = 4;  // packs a thread

// The partial norms that make up one norm of each example, and the bound on it.
struct Group {
  int64_t first_chunk, chunks;
  int64_t first_factor;
  double bound;
};

// A tensor. Each example is cut into `chunks` chunks, of which a warp takes one.
struct Part {
  const void* data;
  void* sum;
  int64_t size, stride;
  int64_t first_chunk, first_factor;
  uint32_t chunks;
  DType dtype;
};

struct Factor {
  double wide;
  float narrow;

  template <class Real>
  LSOPS_DEVICE_INLINE Real as() const {
    return std::is_same_v<Real, double> ? Real(wide) : Real(narrow);
  }
};

struct Batch {
  int64_t examples;
  int64_t chunk_size, chunks;  // of one example, over all tensors
  double* partials;            // (examples, chunks)
  Factor* factors;             // (groups, examples)
  Norm norm;
  bool accumulate;
  bool automatic;
};

template <class Sum, class Real, int kCount>
LSOPS_DEVICE_INLINE Sum power_sum(const Real (&values)[kCount], Norm norm) {
  Sum sum = 0;
#pragma unroll
  for (const Real value : values) {
    const Sum size = fabs(Sum(value));
    sum = fma(size, norm == Norm::l2 ? size : Sum(1), sum);
  }
  return sum;
}

template <class Real>
__global__ void __launch_bounds__(kThreads, 4)
    norm_kernel(const __grid_constant__ List<Part> parts, const Batch batch) {
  uint32_t block;
  const Part& part = parts.mine(block);
  const int lane = int(threadIdx.x % kLanes);
  const int64_t task = int64_t{block} * kWarps + threadIdx.x / kLanes;
  const int64_t example = task / part.chunks, chunk = task - example * part.chunks;
  if (example >= batch.examples) return;  // the whole warp

  const int64_t begin = chunk * batch.chunk_size;
  const int64_t end = chunk + 1 < part.chunks ? begin + batch.chunk_size : part.size;
  constexpr int kRow = kLanes * kPack<Real>;
  double total = 0;
  for (int64_t at = begin + lane * kPack<Real>; at < end; at += kInFlight * kRow) {
    const int left = clamp_count(end - at, kInFlight * kRow);
    Real values[kInFlight * kPack<Real>];
    packs_at<kPack<Real>>([&](int j) {
      return Place{example * part.stride + at + j * kRow,
                   clamp_count(left - j * kRow, kPack<Real>)};
    }).load(part.data, part.dtype, values);
    const Real sum = power_sum<Real>(values, batch.norm);
    total += sum <= Real(FLT_MAX) ? double(sum) : power_sum<double>(values, batch.norm);
  }
  total = warp_sum(total);
  if (lane == 0) batch.partials[example * batch.chunks + part.first_chunk + chunk] = total;
}

// A warp for each example of each group.
__global__ void __launch_bounds__(kThreads)
    factor_kernel(const __grid_constant__ List<Group> groups, const Batch batch) {
  uint32_t block;
  const Group& group = groups.mine(block);
  const int64_t example = int64_t{block} * kWarps + threadIdx.x / kLanes;
  if (example >= batch.examples) return;  // the whole warp
  const double* partials = batch.partials + example * batch.chunks + group.first_chunk;
  double total = 0;
#pragma unroll 8
  for (int64_t chunk = threadIdx.x % kLanes; chunk < group.chunks; chunk += kLanes) {
    total += partials[chunk];
  }
  total = warp_sum(total);
  if (threadIdx.x % kLanes == 0) {
    const double factor =
        clip_factor(batch.norm == Norm::l2 ? sqrt(total) : total, group.bound, batch.automatic);
    batch.factors[group.first_factor + example] = {factor, narrow_factor(factor)};
  }
}

template <class Real>
using Totals = double[kPack<Real>][kThreads];

// A block is 2^width_bits packs wide. Its other threads split the batch into slices.
template <class Real>
__global__ void __launch_bounds__(kThreads, 4)
    sum_kernel(const __grid_constant__ List<Part> parts, const Batch batch, int width_bits) {
  LSOPS_SHARED(Totals<Real>, totals);
  uint32_t block;
  const Part& part = parts.mine(block);
  const int width = 1 << width_bits, slices = kThreads >> width_bits;
  const int slice = int(threadIdx.x) >> width_bits, column = int(threadIdx.x) & (width - 1);
  const int64_t at = (int64_t{block} * width + column) * kPack<Real>;
  const int count = clamp_count(part.size - at, kPack<Real>);

  double total[kPack<Real>] = {};
  for (int64_t first = slice; first < batch.examples && count > 0; first += kInFlight * slices) {
    const int left = clamp_count(batch.examples - first, kInFlight * slices);
    Real factors[kInFlight] = {}, values[kInFlight * kPack<Real>], sum[kPack<Real>] = {};
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      if (j * slices < left) {
        factors[j] = batch.factors[part.first_factor + first + j * slices].template as<Real>();
      }
    }
    packs_at<kPack<Real>>([&](int j) {
      return Place{(first + j * slices) * part.stride + at, j * slices < left ? count : 0};
    }).load(part.data, part.dtype, values);
#pragma unroll
    for (int i = 0; i < kInFlight * kPack<Real>; ++i) {
      const Real factor = factors[i / kPack<Real>];
      // Left out, not multiplied: 0 * NaN is NaN.
      if (factor != 0) sum[i % kPack<Real>] = fma(factor, values[i], sum[i % kPack<Real>]);
    }
#pragma unroll
    for (int i = 0; i < kPack<Real>; ++i) total[i] += sum[i];
  }

#pragma unroll
  for (int i = 0; i < kPack<Real>; ++i) totals[i][threadIdx.x] = total[i];
  __syncthreads();  // slice 0 adds up the others
  if (slice != 0) return;
  for (int other = column + width; other < kThreads; other += width) {
#pragma unroll
    for (int i = 0; i < kPack<Real>; ++i) total[i] += totals[i][other];
  }
  const auto where = packs_at<kPack<Real>>([&](int) { return Place{at, count}; });
  Real result[kPack<Real>] = {};
  if (batch.accumulate) where.load(part.sum, kTypeOf<Real>, result);
#pragma unroll
  for (int i = 0; i < kPack<Real>; ++i) result[i] = Real(result[i] + total[i]);
  where.store(part.sum, kTypeOf<Real>, result);
}

// Enough warps to fill any GPU many times over, and no more, so that the partial norms don't grow
// with batch x model. These counts are fixed, so the bits don't depend on the GPU.
int64_t choose_chunk_size(const ClipWork& work) {
  constexpr int64_t kWarpsWanted = 1 << 17, kMostChunks = 4096, kUnit = 2048;
  int64_t elements = 0;
  for (const Samples& tensor : work.tensors) elements += tensor.size;
  const int64_t chunks =
      std::min(kMostChunks, ceil_div(kWarpsWanted, std::max<int64_t>(work.batch, 1)));
  return ceil_div(elements, chunks * kUnit) * kUnit;
}

template <class Real>
void queue_norms(const std::vector<Part>& parts, const Batch& batch, const Context& context) {
  const auto blocks = [&](const Part& part) {
    return ceil_div(batch.examples * part.chunks, kWarps);
  };
  for (const auto& list : make_lists(parts, blocks)) {
    launch(norm_kernel<Real>, list.owners.blocks(), context, list, batch);
  }
}

template <class Real>
void queue_sums(const std::vector<Part>& parts, const Batch& batch, const Context& context) {
  // Narrower blocks while there are too few, down to 64 bytes, if every slice still gets work.
  constexpr int64_t kBlocksWanted = 2048;
  int64_t packs = 0;
  for (const Part& part : parts) packs += ceil_div(part.size, kPack<Real>);
  int width_bits = ceil_log2(kThreads);
  while (width_bits > 2 && packs >> width_bits < kBlocksWanted &&
         (kThreads >> width_bits) * kInFlight < batch.examples) {
    --width_bits;
  }
  const auto blocks = [&](const Part& part) {
    return ceil_div(part.size, kPack<Real> << width_bits);
  };
  for (const auto& list : make_lists(parts, blocks)) {
    launch(sum_kernel<Real>, list.owners.blocks(), context, list, batch, width_bits);
  }
}

}  // namespace
}  // namespace lsops::cuda

void lsops::backend::clip_sum(const ClipWork& work, const Context& context) {
  using namespace cuda;
  if (work.tensors.empty()) return;
  const DeviceGuard guard(context.device);
  Batch batch{work.batch,      choose_chunk_size(work), 0, nullptr, nullptr, work.norm,
              work.accumulate, work.automatic};
  std::vector<Part> floats, doubles;
  std::vector<Group> groups;
  for (const Samples& tensor : work.tensors) {
    if (work.per_layer || groups.empty()) {
      groups.push_back({batch.chunks, 0, int64_t(groups.size()) * work.batch, tensor.bound});
    }
    const int64_t chunks = ceil_div(tensor.size, batch.chunk_size);
    (tensor.dtype == DType::float64 ? doubles : floats)
        .push_back({tensor.data, tensor.sum, tensor.size, tensor.stride, batch.chunks,
                    groups.back().first_factor, uint32_t(chunks), tensor.dtype});
    groups.back().chunks += chunks;
    batch.chunks += chunks;
  }

  if (work.batch > 0) {
    static_assert(alignof(Factor) == alignof(double) && sizeof(Factor) == 2 * sizeof(double));
    const int64_t partials = work.batch * batch.chunks;
    batch.partials = allocate<double>(context, partials + 2 * work.batch * int64_t(groups.size()));
    batch.factors = reinterpret_cast<Factor*>(batch.partials + partials);
    queue_norms<float>(floats, batch, context);
    queue_norms<double>(doubles, batch, context);
    const auto blocks = [&](const Group&) { return ceil_div(work.batch, kWarps); };
    for (const auto& list : make_lists(groups, blocks)) {
      launch(factor_kernel, list.owners.blocks(), context, list, batch);
    }
  }
  queue_sums<float>(floats, batch, context);
  queue_sums<double>(doubles, batch, context);
}
