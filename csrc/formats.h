// The sum: in rank order, in fp32, rounded once, with one NaN. Every rank, placement, schedule and
// machine therefore gives the same bits.
#pragma once
#include "layout.h"

constexpr u32 kNanWord = 0x7FFF7FFFu;  // NaN as fp32, and as a pair of bf16 or of fp16.

struct Bf16 {
  static constexpr u32 kPerWord = 2;
  static DS4_FN float widen(u32 word, u32 half) {
    return as_float(half ? word & 0xFFFF0000u : word << 16);
  }
  static DS4_FN u32 round(float sum) {
    const u32 bits = as_bits(sum);
    return sum != sum ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

struct Fp16 {
  static constexpr u32 kPerWord = 2;
  static DS4_FN float widen(u32 word, u32 half) { return widen_fp16(word >> 16 * half); }
  static DS4_FN u32 round(float sum) { return sum != sum ? 0x7FFF : round_fp16(sum); }
};

struct Fp32 {
  static constexpr u32 kPerWord = 1;
  static DS4_FN float widen(u32 word, u32) { return as_float(word); }
  static DS4_FN u32 round(float sum) { return sum != sum ? 0x7FFFFFFF : as_bits(sum); }
};

template <class Format>
DS4_FN Pack sum_in_rank_order(const Pack (&terms)[kWorld]) {
  Pack result{};
  DS4_UNROLL for (u32 half = 0; half < Format::kPerWord; ++half) {
    DS4_UNROLL for (u32 w = 0; w < 4; ++w) {
      float sum = Format::widen(terms[0].word[w], half);  // Not 0 + x, which would lose -0.
      DS4_UNROLL for (u32 rank = 1; rank < kWorld; ++rank) {
        sum += Format::widen(terms[rank].word[w], half);
      }
      result.word[w] |= Format::round(sum) << 16 * half;
    }
  }
  return result;
}
