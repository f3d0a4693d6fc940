// An unkind machine, repeatable from a seed. Threads are fibers that may lose the processor at any
// access. The words of a stored pack land one by one, in any order and at any later time, also
// after their launch has ended. Loads tear too.
//
// It is kinder than PTX in three ways. A word lands for all its readers at once (buffers.pml has
// the other case). Accesses to the channel's state take effect at once and in order. A launch sees
// the rank's earlier stores to its own memory even if no stream orders it after them.
#pragma once
#include <ucontext.h>

#include <random>
#include <utility>
#include <vector>

#define DS4_SCALAR_WORDS
#include "fp16_host.h"
#include "wire.h"

struct Barrier {
  u32 threads = 0, waiting = 0, round = 0;
};

struct Launch;

struct Fiber {
  ucontext_t context;
  Launch* launch;
  Barrier* barrier;
  u32 index;
  bool is_idle = false;  // Its warp's leader reads for it, so its own reads cost nothing.
  bool done = false;
  char stack[1 << 15];
};

struct Store {
  u32* to;
  u32 value;
  u32 rank;
  u64 due;
};

// simulator.cpp, which knows the launches, has these two. The second returns the running rank.
void wait_for_earlier_kernels();
u32 note_access(const Pack* address, bool is_write);

inline std::minstd_rand chance;
inline ucontext_t scheduler;
inline Fiber* running;
inline std::vector<Store> in_flight;
inline u64 steps;

inline u32 below(u32 bound) { return chance() % bound; }
inline void pause_thread() { swapcontext(&running->context, &scheduler); }
inline void maybe_pause() {
  if (below(4) == 0) pause_thread();
}

template <class Chosen>
void land(Chosen chosen) {
  size_t kept = 0;
  for (const Store& store : in_flight) {
    if (chosen(store)) {
      *store.to = store.value;
    } else {
      in_flight[kept++] = store;
    }
  }
  in_flight.resize(kept);
}

inline Pack load_relaxed(const Pack* from) {
  note_access(from, false);
  Pack pack;
  for (u32 i = 0, first = below(4); i < 4; ++i) {
    if (below(16) == 0) pause_thread();
    pack.word[(first + i) % 4] = from->word[(first + i) % 4];
  }
  return pack;
}

inline void store_relaxed(Pack* to, Pack pack) {
  maybe_pause();
  const u32 rank = note_access(to, true);
  for (u32 w = 0; w < 4; ++w) {
    const u64 delay = below(2000) ? below(40) : below(20'000);
    in_flight.push_back({&to->word[w], pack.word[w], rank, steps + delay});
  }
}

template <class Integer>
Integer load_relaxed(const Integer* from) {
  maybe_pause();
  return *from;
}

template <class Integer>
void store_relaxed(Integer* to, Integer value) {
  maybe_pause();
  *to = value;
}

inline void fence_system() { maybe_pause(); }  // It orders only integers, which land at once here.

inline void block_barrier() {
  Barrier& barrier = *running->barrier;
  const u32 round = barrier.round;
  if (++barrier.waiting == barrier.threads) barrier = {barrier.threads, 0, round + 1};
  while (barrier.round == round) pause_thread();
}

inline u64 fetch_or(u64* word, u64 bits) {
  maybe_pause();
  return __atomic_fetch_or(word, bits, __ATOMIC_RELAXED);
}

inline u32 fetch_increment(u32* word, u32 largest) {
  maybe_pause();
  return std::exchange(*word, *word >= largest ? 0 : *word + 1);
}

inline void add_relaxed(u64* word, u64 amount) {
  maybe_pause();
  *word += amount;
}

inline u64 now_ns() { return 1 + steps * 1000; }
inline void spin_pause() { pause_thread(); }
inline void ring_doorbell(const ChannelView&, u32) {}

// As in machine_cuda.h, one thread of a warp polls for all, for a bounded time.
template <class Check>
void back_off(const ChannelView&, Check has_arrived) {
  running->is_idle = running->index % 32 != 0;
  for (u32 round = 0; round < 32 && !has_arrived(); ++round) pause_thread();
  running->is_idle = false;
}
