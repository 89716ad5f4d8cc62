// Vectors of LSOPS_VECTOR_BYTES, on the compiler's vector extensions.
//
// Everything under simd/ is compiled once for each instruction set, in the namespace LSOPS_ISA.
// It calls no function of the standard library: the linker could hand one set's copy to them all.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "cpu/kernels.h"

#define LSOPS_UNROLL _Pragma("GCC unroll 16")
#define LSOPS_INLINE_LAMBDA __attribute__((always_inline))

namespace lsops::cpu::LSOPS_ISA {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * kCount)));  // NOLINT(modernize-use-using)
};

template <class T>
constexpr int kLanes = LSOPS_VECTOR_BYTES / sizeof(T);

template <class T, int kCount = kLanes<T>>
using Vec = typename VectorOf<T, kCount>::Type;

template <class V>
using Element = std::decay_t<decltype(std::declval<V>()[0])>;

template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(Element<V>);

// The unsigned integer as wide as T.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t,
                                std::conditional_t<sizeof(T) == 4, uint32_t, uint8_t>>;

LSOPS_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

template <class V>
LSOPS_INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof(V));
  return value;
}

template <class V>
LSOPS_INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof(V));
}

template <class To, class From>
LSOPS_INLINE To cast_bits(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&value);
}

template <class T>
LSOPS_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class Pattern, class V, size_t... kLane>
LSOPS_INLINE V shuffle_lanes(V a, V b, std::index_sequence<kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(int{kLane}, kLanesOf<V>)...);
#else
  using Index = Bits<Element<V>>;
  return __builtin_shuffle(a, b, Vec<Index>{Index(Pattern::source(int{kLane}, kLanesOf<V>))...});
#endif
}

// Lane i of the result is lane Pattern::source(i, lanes) of a followed by b.
template <class Pattern, class V>
LSOPS_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<Pattern>(a, b, std::make_index_sequence<kLanesOf<V>>{});
}

// Shuffles are cheapest within 16 bytes. These two work in such groups, and undo each other.
template <class T, int kHalf>
struct Interleave {
  static constexpr int source(int lane, int lanes) {
    constexpr int kGroup = 16 / sizeof(T);
    return lane - lane % kGroup + kHalf * kGroup / 2 + lane % kGroup / 2 + lane % 2 * lanes;
  }
};

template <class T, int kParity>
struct Deinterleave {
  static constexpr int source(int lane, int lanes) {
    constexpr int kGroup = 16 / sizeof(T);
    const int place = 2 * (lane % kGroup) + kParity;
    return lane - lane % kGroup + place % kGroup + place / kGroup * lanes;
  }
};

// The even (0) or odd (1) runs of kRun lanes, from a and b in turn.
template <int kRun, int kParity>
struct Runs {
  static constexpr int source(int lane, int lanes) {
    return (lane & ~kRun) + kParity * kRun + ((lane & kRun) != 0 ? lanes : 0);
  }
};

template <int kRun, class V>
LSOPS_INLINE void exchange_runs(V* rows) {
  if constexpr (kRun < kLanesOf<V>) {
    LSOPS_UNROLL for (int i = 0; i < kLanesOf<V>; ++i) {
      if ((i & kRun) != 0) continue;
      const V a = rows[i];
      const V b = rows[i + kRun];
      rows[i] = shuffle<Runs<kRun, 0>>(a, b);
      rows[i + kRun] = shuffle<Runs<kRun, 1>>(a, b);
    }
    exchange_runs<2 * kRun>(rows);
  }
}

// Transposes a square of as many vectors as each has lanes.
template <class V>
LSOPS_INLINE void transpose(V* rows) {
  using T = Element<V>;
  constexpr int kGroup = 16 / sizeof(T);
  LSOPS_UNROLL for (int stage = 1; stage < kGroup; stage *= 2) {
    V old[kLanesOf<V>];
    LSOPS_UNROLL for (int i = 0; i < kLanesOf<V>; ++i) old[i] = rows[i];
    LSOPS_UNROLL for (int i = 0; i < kLanesOf<V>; i += 2) {
      const int first = i - i % kGroup + i % kGroup / 2;
      rows[i] = shuffle<Interleave<T, 0>>(old[first], old[first + kGroup / 2]);
      rows[i + 1] = shuffle<Interleave<T, 1>>(old[first], old[first + kGroup / 2]);
    }
  }
  exchange_runs<kGroup>(rows);
}

// The columns of a square whose rows lie `pitch` apart.
template <class Real>
LSOPS_INLINE void load_transposed(const Real* from, int64_t pitch, Vec<Real>* columns) {
  LSOPS_UNROLL for (int k = 0; k < kLanes<Real>; ++k) columns[k] =
      read<Vec<Real>>(from + k * pitch);
  transpose(columns);
}

template <class Real>
LSOPS_INLINE void store_transposed(Vec<Real>* columns, int64_t pitch, Real* to) {
  transpose(columns);
  LSOPS_UNROLL for (int k = 0; k < kLanes<Real>; ++k) write(to + k * pitch, columns[k]);
}

// Keeps a product out of a fused multiply-add, so that the other product of the sum goes in.
template <class V>
LSOPS_INLINE V unfused(V product) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) __asm__("" : "+x"(product));
#endif
  return product;
}

// Keeps a load out of the multiply-adds that use it, each of which would otherwise repeat it.
template <class V>
LSOPS_INLINE V in_register(V value) {
#ifdef __AVX512F__
  __asm__("" : "+v"(value));
#endif
  return unfused(value);
}

template <int kDistance>
struct Swap {
  static constexpr int source(int lane, int /*lanes*/) { return lane ^ kDistance; }
};

template <class V, int kDistance = kLanesOf<V> / 2>
LSOPS_INLINE Element<V> sum_lanes(V value) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    return sum_lanes<V, kDistance / 2>(value + shuffle<Swap<kDistance>>(value, value));
  }
}

// Applies an operation that exists only as an instruction on Piece to every such piece.
template <class Result, class Piece, class V, class Operation>
LSOPS_INLINE Result by_pieces(V value, const Operation& operation) {
  constexpr size_t kPieces = sizeof(V) / sizeof(Piece);  // NOLINT(bugprone-sizeof-expression)
  Result result;
  LSOPS_UNROLL for (size_t i = 0; i < kPieces; ++i) {
    write(reinterpret_cast<char*>(&result) + i * sizeof(Result) / kPieces,
          operation(read<Piece>(reinterpret_cast<const char*>(&value) + i * sizeof(Piece))));
  }
  return result;
}

template <class V>
LSOPS_INLINE V square_root(V value) {
  constexpr bool kSingle = sizeof(Element<V>) == 4;
#ifdef __AVX2__
  return by_pieces<V, Vec<Element<V>, 32 / sizeof(Element<V>)>>(value, [](auto piece) {
    if constexpr (kSingle) {
      return _mm256_sqrt_ps(piece);
    } else {
      return _mm256_sqrt_pd(piece);
    }
  });
#else
  for (int i = 0; i < kLanesOf<V>; ++i) {
    value[i] = kSingle ? __builtin_sqrtf(float(value[i])) : Element<V>(__builtin_sqrt(value[i]));
  }
  return value;
#endif
}

// Calls body(first, count) for whole vectors, with a constant count, and then for the rest.
template <class Real, class Body>
LSOPS_INLINE void each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes<Real> <= count; i += kLanes<Real>) body(i, kLanes<Real>);
  if (i < count) body(i, int(count - i));
}

}  // namespace lsops::cpu::LSOPS_ISA
