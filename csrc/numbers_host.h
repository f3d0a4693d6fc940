// Bit casts and fp16 for CPUs. Plain integer code: compilers before GCC 12 have no _Float16 on x86.
#pragma once
#include "layout.h"

DS4_FN float as_float(u32 bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

DS4_FN u32 as_bits(float value) {
  u32 bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

constexpr u32 kFp16Rebias = (127 - 15) << 23;

DS4_FN float widen_fp16(u32 bits) {
  const u32 magnitude = bits & 0x7FFF;
  const u32 subnormal = as_bits(static_cast<int>(magnitude) * 0x1p-24f);
  const u32 normal = (magnitude << 13) + (magnitude < 0x7C00 ? kFp16Rebias : 2 * kFp16Rebias);
  return as_float((bits & 0x8000) << 16 | (magnitude < 0x0400 ? subnormal : normal));
}

// To nearest, ties to even. The caller deals with NaN.
DS4_FN u32 round_fp16(float value) {
  const u32 magnitude = as_bits(value) & 0x7FFFFFFF;
  // One unit in the last place of 0.5f is 2^-24, an fp16 subnormal's: the addition does the rounding.
  const u32 subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
  const u32 normal = (magnitude - kFp16Rebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const u32 rounded = magnitude < as_bits(0x1p-14f) ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return (as_bits(value) >> 16 & 0x8000) | rounded;
}
