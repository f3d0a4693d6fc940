// Which call of its channel a launch is. Each block reads the number on entry, and the last block
// to finish advances it, so nothing depends on the grid's size or on state in the host.
#pragma once
#include "failure.h"

struct Turn {
  u32 number;
  bool healthy;
};

// The ticket also holds a mark of the running call. Two launches that overlap on one channel
// (graphs replayed on two streams, which the host cannot see) would mix their data: that fails.
DS4_FN Turn begin_turn(const Link& link, const Call& call) {
  // 16 bits of the tag and their complement: the OR of two different marks equals neither.
  const u32 mark = call.tag << 16 | (~call.tag & 0xFFFF);
  const u64 ticket = fetch_or(&link.counter->ticket, mark);
  const bool healthy = load_relaxed(link.failed) == 0;
  const u32 running = static_cast<u32>(ticket);
  const bool alone = running == 0 || running == mark;
  if (!alone) fail(link, call, kOverlap, link.rank);
  return Turn{static_cast<u32>(ticket >> 32), healthy && alone};
}

DS4_FN void end_turn(const Link& link, Turn turn, u32 blocks) {
  if (fetch_add(&link.counter->finished_blocks, 1) != blocks - 1) return;
  store_relaxed(&link.counter->finished_blocks, 0u);
  store_relaxed(&link.counter->ticket, u64{turn.number + 1} << 32);
}
