// Calls with their inputs and right answers, as programs.py writes them to stdin, and a channel's
// memory for ranks that live in one process.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "layout.h"

constexpr unsigned char kUntouched = 0x5A;

[[noreturn]] inline void verdict(const char* text) {
  std::puts(text);
  std::fflush(stdout);
  std::_Exit(0);
}

struct Scripted {
  u32 num_bytes, format, two_shot;
  std::vector<Pack> terms[kWorld], sum;

  std::vector<Pack> blank() const {
    std::vector<Pack> packs(num_bytes / sizeof(Pack) + 2);
    std::memset(packs.data(), kUntouched, packs.size() * sizeof(Pack));
    return packs;
  }

  // Also false after a write past the end.
  bool is_answered_by(const std::vector<Pack>& output) const {
    return std::memcmp(output.data(), sum.data(), sum.size() * sizeof(Pack)) == 0;
  }
};

// The sizes that transport/layout.py gives a channel, in packs.
struct Sizes {
  u32 buffer, broadcast, slice, mailbox, history;
};

struct Script {
  Sizes sizes[2];  // By `at_sender`.
  std::vector<Scripted> calls;
};

inline Script read_script() {
  Script script;
  if (std::fread(script.sizes, sizeof script.sizes, 1, stdin) != 1) verdict("empty script");
  for (u32 head[3]; std::fread(head, sizeof head, 1, stdin) == 1;) {
    Scripted call{head[0], head[1], head[2], {}, {}};
    for (u32 i = 0; i <= kWorld; ++i) {
      std::vector<Pack>& packs = i < kWorld ? call.terms[i] : call.sum;
      packs = call.blank();
      if (std::fread(packs.data(), call.num_bytes, 1, stdin) != 1) verdict("short script");
    }
    script.calls.push_back(call);
  }
  if (script.calls.empty()) verdict("empty script");
  return script;
}

// Each mailbox and history is an allocation of its own, so that a sanitizer sees any overrun.
struct InProcessChannel {
  std::vector<Pack> mailboxes[kWorld][kWorld];  // By sender, and then by receiver or 0.
  std::vector<Pack> histories[kWorld];
  ChannelView views[kWorld] = {};
  ChannelState states[kWorld] = {};
  StatusPage statuses[kWorld] = {};
  Doorbell doorbells[kWorld] = {};
  u32 failed[kWorld] = {};

  InProcessChannel(const Script& script, bool at_sender, u32 first_call, u64 timeout_ns,
                   u32 probe_above_packs) {
    const Sizes sizes = script.sizes[at_sender];
    const auto mailbox = [&](u32 sender, u32 receiver) {
      std::vector<Pack>& packs = mailboxes[sender][at_sender ? 0 : receiver];
      packs.resize(sizes.mailbox);
      return packs.data();
    };
    for (u32 rank = 0; rank < kWorld; ++rank) {
      states[rank].sequence = u64{first_call} << kSequenceShift;
      statuses[rank].timeout_ns = timeout_ns;
      histories[rank].resize(sizes.history);
      ChannelView& view = views[rank];
      for (u32 peer = 0; peer < kWorld; ++peer) {
        view.send_to[peer] = mailbox(rank, peer);
        view.receive_from[peer] = mailbox(peer, rank);
        view.doorbells[peer] = &doorbells[peer];
      }
      view.history = histories[rank].data();
      view.state = &states[rank];
      view.failed = &failed[rank];
      view.status = &statuses[rank];
      view.rank = rank;
      view.at_sender = at_sender;
      view.buffer_packs = sizes.buffer;
      view.broadcast_packs = sizes.broadcast;
      view.slice_packs = sizes.slice;
      view.spin_polls = 4;
      view.probe_above_packs = probe_above_packs;
    }
  }

  static bool holds(const std::vector<Pack>& packs, const void* address) {
    return packs.data() <= address && address < packs.data() + packs.size();
  }

  bool is_mailbox(const void* address) const {
    for (const auto& history : histories) {
      if (holds(history, address)) return false;
    }
    return true;
  }

  // A mailbox at the sender counts as host memory, which is nobody's own.
  bool is_own(u32 rank, const void* address) const {
    for (u32 sender = 0; sender < kWorld && !views[rank].at_sender; ++sender) {
      if (holds(mailboxes[sender][rank], address)) return true;
    }
    return holds(histories[rank], address);
  }
};
