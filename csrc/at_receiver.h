// The push placement. Each pair has a mailbox of three buffers in the receiver's memory. Call k
// uses buffer k % 3, and the receiver wipes the buffer of call k - 1, to zeros, which mean "not
// here yet". There is no fence. With the facts A to C of mailboxes.h, for any one word:
//
//  1. The wipe follows the old data in coherence order: the receiver read that data in call k - 1,
//     and wipes it in call k (B). Its read cannot see the wipe (A).
//  2. So the read in call k + 2 cannot see the old data, since it follows the wipe (A, and the
//     Causality axiom). It cannot see the data of call k + 5 either (C). It sees zero, which it
//     does not accept, or the data of its own call. A wrong sum is impossible.
//  3. That data must not land before the wipe, or it is lost. The sender starts call k + 2 only
//     after it has read the header of call k + 1, which is sent after the wiping grid has completed
//     and its stores have been performed. They went to the receiver's own memory, where the
//     sender's stores arrive too, so no link lies between the wipe and its effect.
//
// Point 3 is about the hardware: PTX itself orders two GPUs' writes only through a release and an
// acquire at system scope. Points 1 and 2 do not depend on it. On a GPU that broke it, the receiver
// would wait in vain and fail at its deadline. tests/support/transport/buffers.pml checks both claims.
#pragma once
#include "sequence.h"
#include "wire.h"

class AtReceiver {
 public:
  static constexpr u32 kMailboxesPerRank = kWorld - 1;
  static constexpr bool kReadsAreRemote = false;

  struct Slot {
    Pack* wire;

    DS4_FN Pack previous() const { return Pack{}; }
    DS4_FN void write(Pack pack) const { store_relaxed(wire, pack); }
    DS4_FN void remember(Pack) const {}
    static DS4_FN Pack resolve(Pack raw, Pack) { return raw; }
  };

  // The direct area follows the `broadcast_packs` that this call uses, which keeps the wipe short.
  DS4_FN AtReceiver(const ChannelView& channel, Sequence sequence, u32 broadcast_packs)
      : channel_(channel),
        buffer_(sequence.number % kReceiverBuffers),
        last_extent_(sequence.last_extent),
        direct_at_(broadcast_packs) {}

  DS4_FN Slot outgoing(u32 peer, Offset at) const { return {channel_.send_to[peer] + index(at)}; }
  DS4_FN Slot incoming(u32 peer, Offset at) const {
    return {channel_.receive_from[peer] + index(at)};
  }

  // Records how much this call fills, and wipes as much as the call before it filled.
  DS4_FN void recycle(Thread thread, u32 direct_packs) const {
    u32* extent = &channel_.state->extent_packs[buffer_];
    if (thread.index == 0) store_relaxed(extent, direct_at_ + direct_packs);
    const u32 used = (buffer_ + kReceiverBuffers - 1) % kReceiverBuffers * channel_.buffer_packs;
    for (u32 step = 1; step < kWorld; ++step) {
      Pack* buffer = channel_.receive_from[peer_at(channel_, step)] + used;
      for (u32 i = thread.index; i < last_extent_; i += thread.count) {
        store_relaxed(buffer + i, Pack{});
      }
    }
  }

 private:
  DS4_FN u32 index(Offset at) const {
    return buffer_ * channel_.buffer_packs + (at.direct ? direct_at_ : 0) + at.packs;
  }

  const ChannelView& channel_;
  const u32 buffer_, last_extent_, direct_at_;
};
