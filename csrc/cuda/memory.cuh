// Loads and stores between a tensor's dtype, known only at run time, and the math type.
//
// Each function branches on the dtype once, outside its loop, and converts only after the last
// load has been issued, so that all of a thread's loads are in flight together.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "cuda/runtime.cuh"

namespace lsops::cuda {

// Calls `work` with a value of the type that an element has in memory: uint16_t or Real.
template <class Real, class Work>
LSOPS_DEVICE_INLINE void with_item(DType dtype, Work work) {
  if constexpr (std::is_same_v<Real, float>) {
    if (dtype != DType::float32) return work(uint16_t{});
  }
  return work(Real{});
}

template <class Item>
LSOPS_DEVICE_INLINE auto widen(Item item, [[maybe_unused]] DType dtype) {
  if constexpr (std::is_same_v<Item, uint16_t>) {
    return dtype == DType::bfloat16 ? __uint_as_float(uint32_t{item} << 16)
                                    : __half2float(__ushort_as_half(item));
  } else {
    return item;
  }
}

template <class Item, class Real>
LSOPS_DEVICE_INLINE Item narrow(Real value, [[maybe_unused]] DType dtype) {
  if constexpr (std::is_same_v<Item, uint16_t>) {
    return dtype == DType::bfloat16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                    : __half_as_ushort(__float2half_rn(value));
  } else {
    return value;
  }
}

// The first `count` elements from `offset` on. What lies past them loads as 0 and is not stored.
struct Place {
  int64_t offset;
  int count;
};

template <class Item, int kWidth>
struct alignas(sizeof(Item) * kWidth) Pack {
  Item item[kWidth];
};

// nvcc would split a plain assignment of the pack into one store an item.
template <class Item, int kWidth>
LSOPS_DEVICE_INLINE void store_pack(Item* address, const Pack<Item, kWidth>& pack) {
  if constexpr (kWidth == 1) {
    *address = pack.item[0];
  } else {
    std::conditional_t<sizeof pack == sizeof(uint4), uint4, uint2> bits;
    memcpy(&bits, &pack, sizeof pack);
    __stwb(reinterpret_cast<decltype(bits)*>(address), bits);
  }
}

// The most elements that one instruction moves.
template <class Real>
constexpr int kPack = 16 / int(sizeof(Real));

// A thread's elements, as packs of kWidth: pack j is at place(j).
template <int kWidth, class PlaceOf>
struct Packs {
  PlaceOf place;

  template <class Real, int kCount>
  LSOPS_DEVICE_INLINE void load(const void* data, DType dtype, Real (&values)[kCount]) const {
    with_item<Real>(dtype, [&](auto zero) {
      using Item = decltype(zero);
      const auto* items = static_cast<const Item*>(data);
      Pack<Item, kWidth> packs[kCount / kWidth] = {};
      if (whole<kCount>(items)) {
#pragma unroll
        for (int j = 0; j < kCount / kWidth; ++j) {
          const Place at = place(j);
          if (at.count > 0) {
            packs[j] = *reinterpret_cast<const Pack<Item, kWidth>*>(items + at.offset);
          }
        }
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const Place at = place(i / kWidth);
          if (i % kWidth < at.count) {
            packs[i / kWidth].item[i % kWidth] = items[at.offset + i % kWidth];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = widen(packs[i / kWidth].item[i % kWidth], dtype);
    });
  }

  template <class Real, int kCount>
  LSOPS_DEVICE_INLINE void store(void* data, DType dtype, const Real (&values)[kCount]) const {
    with_item<Real>(dtype, [&](auto zero) {
      using Item = decltype(zero);
      auto* items = static_cast<Item*>(data);
      Pack<Item, kWidth> packs[kCount / kWidth];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        packs[i / kWidth].item[i % kWidth] = narrow<Item>(values[i], dtype);
      }
      if (whole<kCount>(items)) {
#pragma unroll
        for (int j = 0; j < kCount / kWidth; ++j) {
          const Place at = place(j);
          if (at.count > 0) store_pack(items + at.offset, packs[j]);
        }
      } else {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const Place at = place(i / kWidth);
          if (i % kWidth < at.count) {
            items[at.offset + i % kWidth] = packs[i / kWidth].item[i % kWidth];
          }
        }
      }
    });
  }

 private:
  // Whether every pack is aligned, and either full or empty.
  template <int kCount, class Item>
  LSOPS_DEVICE_INLINE bool whole(const Item* items) const {
    const auto first = uint32_t(reinterpret_cast<uintptr_t>(items) / sizeof(Item));
    uint32_t remainders = 0;
#pragma unroll
    for (int j = 0; j < kCount / kWidth; ++j) {
      const Place at = place(j);
      remainders |= (first + uint32_t(at.offset)) | uint32_t(at.count);
    }
    return remainders % kWidth == 0;
  }
};

template <int kWidth, class PlaceOf>
LSOPS_DEVICE_INLINE Packs<kWidth, PlaceOf> packs_at(PlaceOf place) {
  return {place};
}

}  // namespace lsops::cuda
