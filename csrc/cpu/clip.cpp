// sum += clip_factor(|g_b|) g_b over the examples b, reading memory about once.
//
// Each round adds one group of examples, which is still in the cache, while it measures the next.
// Threads split the model, and meet after each round. A narrow model is too little work for that,
// so there they take slices of the batch. Either way no bit depends on their number.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "common/backend.h"
#include "common/rules.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/workspace.h"

namespace lsops::cpu {
namespace {

// Short enough that its sum stays in the first-level cache and float32 measures it accurately.
constexpr int64_t kChunkLength = 2048;
constexpr int64_t kGroupBytesPerThread = 1 << 20;
constexpr int64_t kLargestGroup = 64;
constexpr int64_t kNarrowBytes = 1 << 16;
constexpr int64_t kSliceExamples = 64;

// Stands in for an example that is left out, since 0 * NaN is NaN.
alignas(kCacheLine) constexpr double kZeros[kChunkLength] = {};

struct Chunk {
  size_t tensor;
  int64_t start, count;
  int64_t elements_before;
};

int64_t example_bytes(const ClipWork& work) {
  int64_t bytes = 0;
  for (const Samples& tensor : work.tensors) bytes += tensor.size * item_size(tensor.dtype);
  return bytes;
}

class ClipSum {
 public:
  ClipSum(const ClipWork& work, int threads) : work_(work), all_(kernels()) {
    for (size_t i = 0; i < work.tensors.size(); ++i) {
      const Samples& tensor = work.tensors[i];
      for (int64_t start = 0; start < tensor.size; start += kChunkLength) {
        chunks_.push_back({i, start, std::min(kChunkLength, tensor.size - start), elements_});
        elements_ += chunks_.back().count;
      }
    }
    const int64_t most = std::clamp<int64_t>(work.batch, 1, kLargestGroup);
    threads_ =
        int(std::min<int64_t>(threads_for(elements_ * most, threads), int64_t(chunks_.size())));
    const int64_t fitting = kGroupBytesPerThread * threads_ / example_bytes(work);
    crowded_ = fitting < kAbreast;
    // Larger groups only serve to meet less often.
    group_ =
        kAbreast * (threads_ == 1 ? 1 : ceil_div(std::clamp<int64_t>(fitting, 1, most), kAbreast));
    measures_.resize(chunks_.size() * size_t(group_));
    factors_.resize((work.per_layer ? work.tensors.size() : 1) * size_t(group_));
  }

  // Sums the examples [begin, end).
  void run(int64_t begin, int64_t end) {
    begin_ = begin;
    end_ = end;
    // `first` is the first example that a round measures.
    for (int64_t first = begin; first < end + group_; first += group_) {
      on_threads(threads_, true, [&](int thread) {
        const size_t from = first_chunk(thread);
        const size_t to = first_chunk(thread + 1);
        for (int64_t member = 0; member < group_; member += kAbreast) {
          for (size_t index = from; index < to; ++index) visit(index, first, member);
        }
      });
      find_factors();
    }
  }

 private:
  size_t first_chunk(int thread) const {
    const int64_t share = elements_ * thread / threads_;
    const auto before = [&](const Chunk& chunk) {
      return chunk.elements_before + chunk.count / 2 < share;
    };
    return size_t(std::partition_point(chunks_.begin(), chunks_.end(), before) - chunks_.begin());
  }

  // One chunk of kAbreast examples of each of the two groups, from `member` on.
  void visit(size_t index, int64_t first, int64_t member) {
    const Chunk& chunk = chunks_[index];
    const Samples& tensor = work_.tensors[chunk.tensor];
    const auto example = [&](int64_t number) -> const void* {
      if (number < begin_ || number >= end_) return kZeros;
      return static_cast<const char*>(tensor.data) +
             (number * tensor.stride + chunk.start) * item_size(tensor.dtype);
    };
    const int64_t sum_item = item_size(math_type(tensor.dtype));
    void* sum = static_cast<char*>(tensor.sum) + chunk.start * sum_item;
    if (first + member == begin_ && !work_.accumulate)
      std::memset(sum, 0, size_t(chunk.count * sum_item));

    const bool wide = tensor.dtype == DType::float64;
    const double* factors = &factors_[(work_.per_layer ? chunk.tensor * group_ : 0) + member];
    ExampleChunks chunks{{}, {}, {}, chunk.count, tensor.dtype, crowded_};
    for (int k = 0; k < kAbreast; ++k) {
      chunks.factor[k] = wide ? factors[k] : narrow_factor(factors[k]);
      chunks.added[k] = chunks.factor[k] > 0 ? example(first - group_ + member + k) : kZeros;
      chunks.measured[k] = example(first + member + k);
    }
    double* measures = &measures_[index * group_ + member];
    if (wide) {
      all_.f64.add_and_measure(chunks, work_.norm, static_cast<double*>(sum), measures);
    } else {
      all_.f32.add_and_measure(chunks, work_.norm, static_cast<float*>(sum), measures);
    }
  }

  void find_factors() {
    std::fill(factors_.begin(), factors_.end(), 0.0);
    for (size_t index = 0; index < chunks_.size(); ++index) {
      double* totals = &factors_[work_.per_layer ? chunks_[index].tensor * group_ : 0];
      for (int64_t i = 0; i < group_; ++i) totals[i] += measures_[index * group_ + i];
    }
    for (size_t i = 0; i < factors_.size(); ++i) {
      const double norm = work_.norm == Norm::l2 ? std::sqrt(factors_[i]) : factors_[i];
      factors_[i] = clip_factor(norm, work_.tensors[i / group_].bound, work_.automatic);
    }
  }

  const ClipWork& work_;
  const Kernels& all_;
  std::vector<Chunk> chunks_;
  int64_t elements_ = 0;
  int64_t begin_ = 0, end_ = 0;
  int threads_;
  int64_t group_;  // a multiple of kAbreast
  bool crowded_;
  std::vector<double> measures_;  // [chunk][example of the group]
  std::vector<double> factors_;   // [tensor, if per layer][example of the group]
};

template <class Real>
void add_to(void* sum, const void* part, int64_t count, bool accumulate) {
  auto* total = static_cast<Real*>(sum);
  const auto* values = static_cast<const Real*>(part);
  for (int64_t i = 0; i < count; ++i) total[i] = accumulate ? total[i] + values[i] : values[i];
}

// Each thread sums a slice into a buffer of its own, and these are added in the batch's order.
void sum_in_slices(const ClipWork& work, int wanted) {
  const int64_t slices = ceil_div(work.batch, kSliceExamples);
  const int threads =
      int(std::min<int64_t>(threads_for(work.batch * example_bytes(work) / 4, wanted), slices));
  const auto padded_bytes = [](const Samples& tensor) {
    return ceil_div(tensor.size * item_size(math_type(tensor.dtype)), kCacheLine) * kCacheLine;
  };
  int64_t bytes = 0;
  for (const Samples& tensor : work.tensors) bytes += padded_bytes(tensor);
  const Workspace<char> buffers(bytes, threads);
  std::vector<ClipWork> parts(size_t(threads), work);
  std::vector<ClipSum> summers;
  for (int thread = 0; thread < threads; ++thread) {
    char* next = buffers.get(thread);
    for (Samples& tensor : parts[thread].tensors)
      tensor.sum = std::exchange(next, next + padded_bytes(tensor));
    parts[thread].accumulate = false;
    summers.emplace_back(parts[thread], 1);
  }

  for (int64_t slice = 0; slice < slices; slice += threads) {
    const int busy = int(std::min<int64_t>(threads, slices - slice));
    on_threads(busy, true, [&](int thread) {
      const int64_t begin = (slice + thread) * kSliceExamples;
      summers[thread].run(begin, std::min(begin + kSliceExamples, work.batch));
    });
    for (int thread = 0; thread < busy; ++thread) {
      for (size_t i = 0; i < work.tensors.size(); ++i) {
        const Samples& tensor = work.tensors[i];
        const auto add = tensor.dtype == DType::float64 ? add_to<double> : add_to<float>;
        add(tensor.sum, parts[thread].tensors[i].sum, tensor.size,
            work.accumulate || slice + thread > 0);
      }
    }
  }
}

}  // namespace
}  // namespace lsops::cpu

void lsops::backend::clip_sum(const ClipWork& work, const Context& context) {
  if (work.batch > cpu::kSliceExamples && cpu::example_bytes(work) <= cpu::kNarrowBytes) {
    cpu::sum_in_slices(work, context.threads);
  } else {
    cpu::ClipSum(work, context.threads).run(0, work.batch);
  }
}
