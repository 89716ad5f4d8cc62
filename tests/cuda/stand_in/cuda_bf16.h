// CUDA's bfloat16 conversions, on the host.
#pragma once

#include <cmath>
#include <cstdint>

inline uint16_t __bfloat16_as_ushort(uint16_t value) { return value; }

inline uint16_t __float2bfloat16_rn(float value) {
  if (std::isnan(value)) return 0x7fff;
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16);  // ties go to even
}
