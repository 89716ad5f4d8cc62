// The solve of (W + sigma D^T D) z = b on one line, for a Value that is a double, or a vector with
// a line in each lane. D is the difference of order p.
//
// A banded Cholesky factorization would lose as many digits as sigma 4^p / w has, or as a gap's
// length to the power 2p. So the matrix is never formed. With x[k] the k-th difference of z, taken
// backwards from the present point, the least cost of all that lies behind that point is
//
//   sum over k < p of  weight[k] r[k]^2 - 2 pull[k] r[k],    r[k] = x[k] + sum over j < k of
//   row[k][j] x[j].
//
// One point on, x[k] = x'[k] + x'[k + 1], and the penalty adds the row x'[p] with weight sigma.
// Then p Givens rotations, in Gentleman's form without square roots, make the rows triangular
// again. Weights are only ever added, multiplied and divided. The row that holds x'[p] takes its
// best value, and the way back undoes the rotations on the rows' values. r[0] is z itself.
//
// The line starts from no cost at all, as if it had an endless gap before it. That changes nothing.
#pragma once

#include "common/whittaker_work.h"

#ifdef __CUDACC__
#define LSOPS_EACH_ROW  // nvcc unrolls these loops unasked
#else
#define LSOPS_EACH_ROW _Pragma("GCC unroll 4")
#endif

namespace lsops::whittaker {

// Added to each weight, so that none that divides is 0. It is far below any that matters.
constexpr double kTiny = 1e-280;

// The cost behind a point.
template <int kOrder, class Value>
struct Cost {
  Value weight[kOrder], pull[kOrder], row[kOrder][kOrder];
  Value points;  // how many have a weight that counts
};

// What the way back needs of one point. Rotation k takes `keep` of row k and `take` of the row that
// is carried down, whose leading coefficient is `lead`.
template <int kOrder, class Value>
struct Rotations {
  Value best, take[kOrder], keep[kOrder], lead[kOrder];
};

template <class Value>
LSOPS_INLINE Value constant(double value) {
  return value - Value{};
}

// `value` where `number` is in [0, kLargest], and NaN elsewhere.
template <class Value>
LSOPS_INLINE Value if_in_range(Value number, Value value) {
  const auto nan = constant<Value>(__builtin_nan(""));
  const Value bounded = number <= WhittakerWork::kLargest ? number : nan;
  return bounded >= 0 ? value : nan;
}

// Moves the cost one point on, and adds w z^2 - 2 b z for that point.
template <int kOrder, class Value>
LSOPS_INLINE void advance(Cost<kOrder, Value>& cost, Value sigma, Value w, Value b,
                          Rotations<kOrder, Value>& rotations) {
  Value carried[kOrder], weight = sigma, pull{};
  LSOPS_EACH_ROW for (int k = kOrder - 1; k >= 0; --k) {
    Value moved[kOrder];  // row k in terms of x', but for its leading 1
    LSOPS_EACH_ROW for (int j = 0; j <= k; ++j) {
      moved[j] = j < k ? cost.row[k][j] : constant<Value>(1);
      if (j > 0) moved[j] += cost.row[k][j - 1];
    }
    const bool is_top = k == kOrder - 1;  // what is carried is still x'[p] alone
    const Value lead = is_top ? constant<Value>(1) : carried[k + 1];
    const Value own = cost.weight[k];
    const Value total = own + weight * (lead * lead);
    const Value inverse = 1 / total;  // the next point waits for it, so it is the last factor
    const Value keep = own * inverse, take = weight * lead * inverse;
    rotations.take[k] = take;
    if (is_top) {
      rotations.best = cost.pull[k] * inverse;
      pull = take * cost.pull[k];
      LSOPS_EACH_ROW for (int j = 0; j <= k; ++j) carried[j] = moved[j];
    } else {
      rotations.keep[k] = keep;
      rotations.lead[k] = lead;
      cost.weight[k + 1] = total;
      cost.pull[k + 1] = cost.pull[k] + lead * pull;
      pull = take * cost.pull[k] - keep * pull;
      LSOPS_EACH_ROW for (int j = 0; j <= k; ++j) {
        cost.row[k + 1][j] = (own * moved[j] + weight * lead * carried[j]) * inverse;
        carried[j] = lead * moved[j] - carried[j];
      }
    }
    weight = weight * own * inverse;
  }
  // Every step so far had determinant 1, so what is left of the carried row is x'[0] exactly.
  cost.weight[0] = weight + (w + kTiny);
  cost.pull[0] = pull + b;
  cost.points += w >= WhittakerWork::kSmallest ? constant<Value>(1) : Value{};
}

// Moves the rows' values one point back.
template <int kOrder, class Value>
LSOPS_INLINE void retreat(const Rotations<kOrder, Value>& rotations, Value* values) {
  Value carried = values[0];
  LSOPS_EACH_ROW for (int k = 0; k + 1 < kOrder; ++k) {
    values[k] = values[k + 1] + rotations.take[k] * carried;
    carried = rotations.lead[k] * values[k + 1] - rotations.keep[k] * carried;
  }
  values[kOrder - 1] = rotations.best + rotations.take[kOrder - 1] * carried;
}

// The rows' values at the last point.
template <int kOrder, class Value>
LSOPS_INLINE void finish(const Cost<kOrder, Value>& cost, Value sigma, int64_t size,
                         Value* values) {
  const auto all = constant<Value>(double(size));
  const Value needed =
      sigma >= WhittakerWork::kSmallest ? (size < kOrder ? all : constant<Value>(kOrder)) : all;
  LSOPS_EACH_ROW for (int k = 0; k < kOrder; ++k) {
    const Value best = cost.pull[k] / cost.weight[k];
    values[k] = if_in_range(sigma, if_in_range(cost.points - needed, best));
  }
}

// A stretch of a line.
template <int kOrder, class Value, int kPoints>
struct Block {
  Value y[kPoints], w[kPoints];
  Rotations<kOrder, Value> rotations[kPoints];

  // Moves the cost over `count` points of y and w, and tells `line` of each as it is reached.
  template <class Line>
  LSOPS_INLINE void rotate(Cost<kOrder, Value>& cost, Value sigma, bool premultiplied, int count,
                           const Line& line) {
#ifdef __CUDA_ARCH__
#pragma unroll 1  // or the rotations would spill from the registers
#endif
    for (int i = 0; i < count; ++i) {
      line.passing(i);
      Value weight = w[i], b = y[i];
      if (!premultiplied) {
        weight = b == b ? weight : Value{};  // NOLINT(misc-redundant-expression): false for NaN
        b = weight > 0 ? weight * b : Value{};
      }
      advance(cost, sigma, weight, if_in_range(w[i], b), rotations[i]);
    }
  }

  // Replaces y by the solution.
  LSOPS_INLINE void undo(int count, Value* values) {
    for (int i = count - 1; i >= 0; --i) {
      y[i] = values[0];
      retreat(rotations[i], values);
    }
  }
};

// To keep all of a line's rotations would take several times its memory. So this first pass solves
// only the last block. It saves the cost before each of the others, and returns their number.
//
// `line` has load(first, count, y, w), store(first, count, z), saved(block) and passing(point).
template <int kOrder, class Value, int kPoints, class Line>
LSOPS_INLINE int64_t solve_last_block(const WhittakerWork& work, Value sigma, const Line& line,
                                      Block<kOrder, Value, kPoints>& block, Value* values) {
  const int64_t last = (work.size - 1) / kPoints;
  const int rest = int(work.size - last * kPoints);
  Cost<kOrder, Value> cost{};
  for (Value& weight : cost.weight) weight += kTiny;
  for (int64_t index = 0; index <= last; ++index) {
    if (index < last) line.saved(index) = cost;
    const int count = index < last ? kPoints : rest;
    line.load(index * kPoints, count, block.y, block.w);
    block.rotate(cost, sigma, work.premultiplied, count, line);
  }
  finish(cost, sigma, work.size, values);
  block.undo(rest, values);
  line.store(last * kPoints, rest, block.y);
  return last;
}

// The way back rotates each block again.
template <int kOrder, class Value, int kPoints, class Line>
LSOPS_INLINE void solve_line(const WhittakerWork& work, Value sigma, const Line& line,
                             Block<kOrder, Value, kPoints>& block) {
  Value values[kOrder];
  for (int64_t index = solve_last_block(work, sigma, line, block, values); index-- > 0;) {
    Cost<kOrder, Value> cost = line.saved(index);
    line.load(index * kPoints, kPoints, block.y, block.w);
    block.rotate(cost, sigma, work.premultiplied, kPoints, line);
    block.undo(kPoints, values);
    line.store(index * kPoints, kPoints, block.y);
  }
}

}  // namespace lsops::whittaker
