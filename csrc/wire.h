// Words that announce their own arrival, so that the protocol needs no flags and no barrier.
//
// A word travels as min(word, 0xFFFFFFFD) + 1, which is never 0 and never all ones. Wiped memory,
// a link that delivers zeros and a device that has left the bus all read as "not here yet". The
// two words that the clamp changes are NaN before and after it, in every format.
#pragma once
#include "layout.h"

constexpr u32 kLargestWord = 0xFFFFFFFDu;

DS4_FN Pack filled(u32 word) { return Pack{{word, word, word, word}}; }

DS4_FN Pack encode(Pack pack) {
  DS4_UNROLL for (u32 w = 0; w < 4; ++w) {
    pack.word[w] = (pack.word[w] < kLargestWord ? pack.word[w] : kLargestWord) + 1;
  }
  return pack;
}

DS4_FN Pack decode(Pack pack) {
  DS4_UNROLL for (u32 w = 0; w < 4; ++w) pack.word[w] -= 1;
  return pack;
}

// Every word is checked: neither PCIe nor PTX promises that 16 bytes arrive together.
DS4_FN bool has_arrived(Pack pack) {
  u32 absent = 0;
  DS4_UNROLL for (u32 w = 0; w < 4; ++w) absent |= pack.word[w] - 1 > kLargestWord;
  return !absent;
}
