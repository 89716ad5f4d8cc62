// One instruction set's Whittaker kernels: they bring a block of each line into a vector's lanes.
#include "common/whittaker.h"

#include "cpu/simd/vec.h"

namespace lsops::cpu::LSOPS_ISA {
namespace {

using whittaker::Block;
using whittaker::Cost;
using whittaker::Rotations;
using Wide = Vec<double>;

template <class Value>
constexpr int kWidth = sizeof(Value) / sizeof(double);  // NOLINT(bugprone-sizeof-expression)

// One array's part of a group. Lanes beyond the last line repeat it.
template <class Value, class Item>
class Lanes {
 public:
  static constexpr int kCount = kWidth<Value>;

  Lanes(const Lines<Item>& array, const WhittakerWork& work, int64_t first, int64_t next)
      : step_(array.step) {
    for (int lane = 0; lane < kCount; ++lane) {
      starts_[lane] = array.start(smaller(first + lane, work.lines - 1), work.inner);
      adjacent_ = adjacent_ && starts_[lane] == starts_[0] + lane;
      shared_ = shared_ && starts_[lane] == starts_[0];
    }
    next_ = reinterpret_cast<uintptr_t>(array.start(smaller(next, work.lines - 1), work.inner));
    next_step_ = (step_ == 1 ? kCount : step_) * sizeof(double);
  }

  void load(int64_t first, int count, Value* values) const {
    int i = 0;
    if (shared_) {
      for (; i < count; ++i) values[i] = whittaker::constant<Value>(*at(0, first + i));
    } else if (adjacent_) {
      for (; i < count; ++i) values[i] = read<Value>(at(0, first + i));
    } else if constexpr (kCount > 1) {
      for (; step_ == 1 && i + kCount <= count; i += kCount) {
        Value square[kCount];
        LSOPS_UNROLL for (int k = 0; k < kCount; ++k) square[k] = read<Value>(at(k, first + i));
        transpose(square);
        LSOPS_UNROLL for (int k = 0; k < kCount; ++k) values[i + k] = square[k];
      }
      for (; i < count; ++i) {
        Value value{};
        LSOPS_UNROLL for (int k = 0; k < kCount; ++k) value[k] = *at(k, first + i);
        values[i] = value;
      }
    }
  }

  void store(int64_t first, int count, const Value* values) const {
    int i = 0;
    if (adjacent_) {
      for (; i < count; ++i) write(at(0, first + i), values[i]);
    } else if constexpr (kCount > 1) {
      for (; step_ == 1 && i + kCount <= count; i += kCount) {
        Value square[kCount];
        LSOPS_UNROLL for (int k = 0; k < kCount; ++k) square[k] = values[i + k];
        transpose(square);
        LSOPS_UNROLL for (int k = 0; k < kCount; ++k) write(at(k, first + i), square[k]);
      }
      for (; i < count; ++i) {
        LSOPS_UNROLL for (int k = 0; k < kCount; ++k) * at(k, first + i) = values[i][k];
      }
    }
  }

  // Over all points, this covers the lines from `next` on, if they lie as these do.
  LSOPS_INLINE void prefetch_next(int point) const { prefetch(next_ + point * next_step_); }

 private:
  LSOPS_INLINE Item* at(int lane, int64_t point) const { return starts_[lane] + point * step_; }

  Item* starts_[kCount];
  int64_t step_;
  uintptr_t next_, next_step_;
  bool adjacent_ = true, shared_ = true;
};

// The lines of one Value, as solve_line() wants them. The following group starts at `next`.
template <int kOrder, class Value>
class Group {
 public:
  Group(const WhittakerWork& work, int64_t first, int64_t next, Cost<kOrder, Value>* saved)
      : y_(work.y, work, first, next),
        weights_(work.weights, work, first, next),
        out_(work.out, work, first, next),
        saved_(saved) {}

  Cost<kOrder, Value>& saved(int64_t block) const { return saved_[block]; }

  void load(int64_t first, int count, Value* y, Value* w) const {
    y_.load(first, count, y);
    weights_.load(first, count, w);
  }

  void store(int64_t first, int count, const Value* z) const { out_.store(first, count, z); }

  // The arithmetic leaves memory idle, so ask for the next group's lines meanwhile.
  LSOPS_INLINE void passing(int point) const {
    if constexpr (kWidth<Value> > 1) {
      y_.prefetch_next(point);
      weights_.prefetch_next(point);
      out_.prefetch_next(point);
    }
  }

 private:
  Lanes<Value, const double> y_, weights_;
  Lanes<Value, double> out_;
  Cost<kOrder, Value>* saved_;
};

// A line in each lane. The scratch holds this, and then the saved costs.
template <int kOrder>
struct ManyLines {
  using Value = Wide;
  static constexpr int kPoints = 1024;  // a block fits the second-level cache

  Block<kOrder, Wide, kPoints> block;

  void solve(const WhittakerWork& work, int64_t first, Cost<kOrder, Wide>* saved) {
    Wide sigma{};
    Lanes<Wide, const double>(work.sigmas, work, first, first).load(0, 1, &sigma);
    whittaker::solve_line(work, sigma,
                          Group<kOrder, Wide>(work, first, first + kWidth<Wide>, saved), block);
  }
};

// Between a struct of doubles, and one lane of the same struct of vectors.
template <class Narrow>
LSOPS_INLINE void put_lane(const Narrow& from, int lane, void* to) {
  for (size_t i = 0; i < sizeof(Narrow); i += sizeof(double)) {
    write(static_cast<char*>(to) + i * kWidth<Wide> + lane * sizeof(double),
          read<double>(reinterpret_cast<const char*>(&from) + i));
  }
}

template <class Narrow>
LSOPS_INLINE Narrow get_lane(const void* from, int lane) {
  Narrow to;
  LSOPS_UNROLL for (size_t i = 0; i < sizeof(Narrow); i += sizeof(double)) {
    write(reinterpret_cast<char*>(&to) + i,
          read<double>(static_cast<const char*>(from) + i * kWidth<Wide> + lane * sizeof(double)));
  }
  return to;
}

// A line alone. Its first pass waits for a division at each point. On the way back the blocks do
// not depend on each other's rotations, so each lane rotates one.
template <int kOrder>
struct OneLine {
  using Value = double;
  static constexpr int kPoints = 64;  // both blocks fit the first-level cache

  Block<kOrder, Wide, kPoints> wide;
  Block<kOrder, double, kPoints> block;

  void solve(const WhittakerWork& work, int64_t index, Cost<kOrder, double>* saved) {
    const Group<kOrder, double> line(work, index, index, saved);
    const double sigma = *work.sigmas.start(index, work.inner);
    double values[kOrder];
    int64_t end = whittaker::solve_last_block(work, sigma, line, block, values);
    const auto cut = [&](auto array) {
      return decltype(array){array.start(index, work.inner), kPoints * array.step, array.step, 0};
    };
    const WhittakerWork blocks{cut(work.y), cut(work.weights), {}, cut(work.out), end, kPoints, 1,
                               kOrder,      work.premultiplied};
    while (end > 0) {
      const int lanes = int(smaller(end, kWidth<Wide>));
      const int64_t first = end - lanes;
      Cost<kOrder, Wide> cost{};
      for (int lane = 0; lane < kWidth<Wide>; ++lane) {
        put_lane(saved[smaller(first + lane, blocks.lines - 1)], lane, &cost);
      }
      const Group<kOrder, Wide> group(blocks, first, first - smaller(first, kWidth<Wide>), nullptr);
      group.load(0, kPoints, wide.y, wide.w);
      wide.rotate(cost, splat(sigma), work.premultiplied, kPoints, group);
      for (int lane = lanes - 1; lane >= 0; --lane) {
        for (int i = kPoints - 1; i >= 0; --i) {
          block.y[i] = values[0];
          whittaker::retreat(get_lane<Rotations<kOrder, double>>(&wide.rotations[i], lane), values);
        }
        line.store(--end * kPoints, kPoints, block.y);
      }
    }
  }
};

template <template <int> class Method, int kOrder>
constexpr WhittakerKernel kernel() noexcept {
  using Scratch = Method<kOrder>;
  using Saved = Cost<kOrder, typename Scratch::Value>;
  return {kWidth<typename Scratch::Value>,
          [](int64_t size) {
            return int64_t{sizeof(Scratch)} + size / Scratch::kPoints * int64_t{sizeof(Saved)};
          },
          [](const WhittakerWork& work, int64_t first, void* memory) {
            auto* scratch = static_cast<Scratch*>(memory);
            scratch->solve(work, first, reinterpret_cast<Saved*>(scratch + 1));
          }};
}

}  // namespace

extern const WhittakerKernels kWhittaker{
    {kernel<ManyLines, 1>(), kernel<ManyLines, 2>(), kernel<ManyLines, 3>()},
    {kernel<OneLine, 1>(), kernel<OneLine, 2>(), kernel<OneLine, 3>()}};

}  // namespace lsops::cpu::LSOPS_ISA
