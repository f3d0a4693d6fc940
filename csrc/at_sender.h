// The pull and host placements. Each rank has one mailbox of two buffers, which only it writes and
// its peers read across a link. Call k uses buffer k % 2.
//
// Nothing is wiped. A wipe would cross the link in the host placement, and in both it would need a
// fence: a reader that missed another GPU's wipe would add up old data. Instead, the sender never
// writes the word that a slot already holds; it writes `kRepeatWord` to mean "the same again". A
// word has arrived once it differs from the one before it. The sender and the readers each keep
// that earlier word in a history in their own memory.
//
// There is no fence. With the facts A to C of mailboxes.h, for any one word:
//
//  1. Its writes come from one rank, one in a call at most, and so are in coherence order (A).
//  2. Each of its readers reads every one of them. That is why the areas have fixed bounds: every
//     peer reads all that is broadcast, and one fixed peer all that goes to a direct area.
//  3. A reader that waits for write n has read write n - 1 in an earlier call, so it cannot see
//     anything older (B, and the Causality axiom). It cannot see write n + 1, which is at least two
//     calls later (C). It sees write n - 1, which it does not accept, or write n.
//
// So neither a wrong sum nor a lost word is possible, however late a store lands, and in whatever
// order. tests/support/transport/buffers.pml checks this.
#pragma once
#include "sequence.h"
#include "wire.h"

class AtSender {
 public:
  static constexpr u32 kMailboxesPerRank = 1;
  static constexpr bool kReadsAreRemote = true;

  struct Slot {
    Pack* wire;
    Pack* history;

    DS4_FN Pack previous() const { return load_relaxed(history); }

    DS4_FN void write(Pack pack) const {
      Pack before = previous();
      DS4_UNROLL for (u32 p = 0; p < kParts; ++p) {
        pack[p] = pack[p] == before[p] ? splat(kRepeatWord) : pack[p];
      }
      store_relaxed(wire, pack);
      remember(pack);
    }

    DS4_FN void remember(Pack raw) const { store_relaxed(history, raw); }

    // Turns what was read into the words of wire.h, with zeros for those that have not changed.
    static DS4_FN Pack resolve(Pack raw, Pack before) {
      DS4_UNROLL for (u32 p = 0; p < kParts; ++p) {
        const Word word = raw[p] == kRepeatWord ? before[p] : raw[p];
        raw[p] = raw[p] == before[p] ? splat(0) : word;
      }
      return raw;
    }
  };

  // A buffer is the broadcast area, and then a direct area for each peer. Its history is a copy of
  // it, and then for each peer a copy of the two areas that this rank reads of that peer's.
  DS4_FN AtSender(const ChannelView& channel, Sequence sequence, u32)
      : channel_(channel),
        buffer_at_(sequence.number % kSenderBuffers * channel.buffer_packs),
        history_(channel.history + sequence.number % kSenderBuffers * history_of(kWorld)) {}

  DS4_FN Slot outgoing(u32 peer, Offset at) const {
    const u32 index = index_of(at, steps_between(channel_.rank, peer));
    return {channel_.send_to[peer] + buffer_at_ + index, history_ + index};
  }

  DS4_FN Slot incoming(u32 peer, Offset at) const {
    const u32 steps = steps_between(peer, channel_.rank);
    return {channel_.receive_from[peer] + buffer_at_ + index_of(at, steps),
            history_ + history_of(steps) + index_of(at, 1)};
  }

  DS4_FN void recycle(Thread, u32) const {}

 private:
  static DS4_FN u32 steps_between(u32 sender, u32 receiver) {
    return receiver > sender ? receiver - sender : receiver + kWorld - sender;
  }

  DS4_FN u32 index_of(Offset at, u32 steps) const {
    const u32 direct_at = channel_.broadcast_packs + (steps - 1) * channel_.slice_packs;
    return (at.direct ? direct_at : 0) + at.packs;
  }

  // Where the history of the peer that is `steps` places before this rank starts.
  DS4_FN u32 history_of(u32 steps) const {
    return channel_.buffer_packs + (steps - 1) * (channel_.broadcast_packs + channel_.slice_packs);
  }

  const ChannelView& channel_;
  const u32 buffer_at_;
  Pack* const history_;
};
