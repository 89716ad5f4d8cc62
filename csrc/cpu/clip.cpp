// sum += clip_factor(|g_b|) g_b over the examples b, reading memory about once.
//
// Each round adds one group of examples, which is still in the cache, while it measures the next.
// Threads split the model and not the batch, so they need no sums of their own, and no bit
// depends on their number.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/backend.h"
#include "common/rules.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"

namespace lsops::cpu {
namespace {

// Short enough that its sum stays in the first-level cache and float32 measures it accurately.
constexpr int64_t kChunkLength = 2048;
constexpr int64_t kGroupBytesPerThread = 1 << 20;
constexpr int64_t kLargestGroup = 64;

struct Chunk {
  size_t tensor;
  int64_t start, count;
  int64_t elements_before;
};

class ClipSum {
 public:
  ClipSum(const ClipWork& work, int threads) : work_(work), all_(kernels()) {
    int64_t bytes = 0;
    for (size_t i = 0; i < work.tensors.size(); ++i) {
      const Samples& tensor = work.tensors[i];
      for (int64_t start = 0; start < tensor.size; start += kChunkLength) {
        chunks_.push_back({i, start, std::min(kChunkLength, tensor.size - start), elements_});
        elements_ += chunks_.back().count;
      }
      bytes += tensor.size * item_size(tensor.dtype);
    }
    const int64_t most = std::clamp<int64_t>(work.batch, 1, kLargestGroup);
    threads_ =
        int(std::min<int64_t>(threads_for(elements_ * most, threads), int64_t(chunks_.size())));
    group_ = std::clamp<int64_t>(kGroupBytesPerThread * threads_ / bytes, 1, most);
    measures_.resize(chunks_.size() * size_t(group_));
    factors_.resize((work.per_layer ? work.tensors.size() : 1) * size_t(group_));
  }

  void run() {
    // `first` is the first example that a round measures.
    for (int64_t first = 0; first < work_.batch + group_; first += group_) {
      on_threads(threads_, true, [&](int thread) {
        const size_t end = first_chunk(thread + 1);
        for (size_t i = first_chunk(thread); i < end; ++i) round(i, first);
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

  void round(size_t index, int64_t first) {
    const Chunk& chunk = chunks_[index];
    const Samples& tensor = work_.tensors[chunk.tensor];
    const auto example = [&](int64_t number) -> const void* {
      if (number < 0 || number >= work_.batch) return nullptr;
      return static_cast<const char*>(tensor.data) +
             (number * tensor.stride + chunk.start) * item_size(tensor.dtype);
    };
    const int64_t sum_item = item_size(math_type(tensor.dtype));
    void* sum = static_cast<char*>(tensor.sum) + chunk.start * sum_item;
    if (first == 0 && !work_.accumulate) std::memset(sum, 0, size_t(chunk.count * sum_item));

    const double* factors = &factors_[work_.per_layer ? chunk.tensor * group_ : 0];
    for (int64_t i = 0; i < group_; ++i) {
      const bool wide = tensor.dtype == DType::float64;
      const double factor = wide ? factors[i] : narrow_factor(factors[i]);
      const ExamplePair pair{factor > 0 ? example(first - group_ + i) : nullptr, example(first + i),
                             chunk.count, tensor.dtype};
      measures_[index * group_ + i] =
          wide
              ? all_.f64.add_and_measure(pair, factor, work_.norm, static_cast<double*>(sum))
              : all_.f32.add_and_measure(pair, float(factor), work_.norm, static_cast<float*>(sum));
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
      factors_[i] = clip_factor(norm, work_.tensors[i / group_].bound);
    }
  }

  const ClipWork& work_;
  const Kernels& all_;
  std::vector<Chunk> chunks_;
  int64_t elements_ = 0;
  int threads_;
  int64_t group_;
  std::vector<double> measures_;  // [chunk][example of the group]
  std::vector<double> factors_;   // [tensor, if per layer][example of the group]
};

}  // namespace
}  // namespace lsops::cpu

void lsops::backend::clip_sum(const ClipWork& work, const Context& context) {
  cpu::ClipSum(work, context.threads).run();
}
