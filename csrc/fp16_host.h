// fp16 for CPUs, in plain arithmetic: compilers before GCC 12 have no _Float16 on x86.
#pragma once
#include "words.h"

constexpr u32 kFp16Rebias = (127 - 15) << 23;
// The last place of 0.5f is worth 2^-24, as an fp16 subnormal's is. Adding 0.5f therefore rounds a
// tiny number to a subnormal, and subtracting it widens one.
constexpr u32 kOneHalf = 0x3F000000;

DS4_FN Real widen_fp16(Word bits) {
  const Word magnitude = bits & 0x7FFFu;
  const Word subnormal = as_bits(as_real(magnitude + kOneHalf) - 0.5f);
  const Word normal = (magnitude << 13) + kFp16Rebias;
  const Word wide = magnitude < 0x7C00u ? normal : normal + kFp16Rebias;
  return as_real((bits & 0x8000u) << 16 | (magnitude < 0x0400u ? subnormal : wide));
}

// To nearest, ties to even. The caller deals with NaN.
DS4_FN Word round_fp16(Real value) {
  const Word magnitude = as_bits(value) & 0x7FFFFFFFu;
  const Word subnormal = as_bits(as_real(magnitude) + 0.5f) - kOneHalf;
  const Word normal = (magnitude - kFp16Rebias + 0xFFFu + (magnitude >> 13 & 1u)) >> 13;
  const Word narrow = normal < 0x7C00u ? normal : splat(0x7C00);
  return (as_bits(value) >> 16 & 0x8000u) | (magnitude < 0x38800000u ? subnormal : narrow);
}
