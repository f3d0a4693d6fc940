// The protocol on machine_simulated.h, with a grid of several blocks that changes at every launch.
// Usage: simulator SEED AT_SENDER EVENT < script. It prints "ok" or what went wrong.
//
// EVENT befalls rank 1 at a seeded moment: none, kill, freeze (past the deadline), size, format,
// schedule, skip (a call that only it makes differently or not at all), or overlap.
//
// With the EVENT `traffic PROBE_ABOVE_PACKS LATE`, grids have a thread for each pack, as on a GPU,
// and rank 1 starts each call LATE steps a thread after the others. It then prints how many bytes
// rank 0 wrote to mailboxes and read from them.
#include <algorithm>
#include <list>
#include <memory>
#include <string>

#include "machine_simulated.h"
// The protocol is written in the machine's terms, so it comes second.
#include "all_reduce.h"
#include "script.h"

constexpr u32 kVictim = 1;
constexpr u64 kDeadlineSteps = 150'000;
constexpr u32 kGpuBlockThreads = 256;

struct Launch {
  const Scripted* step;
  const ChannelView* channel;
  Call call;
  std::vector<Pack> input, output;
  bool after_failure, has_waited, has_sent, was_overtaken;
  u32 blocks, threads_per_block;
  std::vector<Sequence> sequences;
  std::vector<Barrier> barriers;
  std::vector<std::unique_ptr<Fiber>> alive;
};

struct Rank {
  std::list<Launch> launches;
  size_t next = 0;
  u64 paused_until = 0;
  u64 bytes_written = 0, bytes_read = 0;
};

Rank ranks[kWorld];
InProcessChannel* shared;

// The kernel ahead completes only now: the input appears, and the rank's earlier launches have
// their stores to its own memory performed. Stores to any other memory stay in flight.
void wait_for_earlier_kernels() {
  maybe_pause();
  Launch& launch = *running->launch;
  if (launch.has_waited) return;
  launch.has_waited = true;
  const u32 rank = launch.channel->rank;
  std::copy_n(launch.step->terms[rank].begin(), launch.input.size(), launch.input.begin());
  land([&](const Store& store) { return store.rank == rank && shared->is_own(rank, store.to); });
}

u32 note_access(const Pack* address, bool is_write) {
  Launch& launch = *running->launch;
  const u32 rank = launch.channel->rank;
  if (launch.after_failure) verdict("touched a mailbox after failing");
  if (launch.was_overtaken && !launch.channel->status->failure) verdict("overlap unnoticed");
  for (Launch& other : ranks[rank].launches)
    other.was_overtaken |= &other != &launch && other.has_sent;
  launch.has_sent = true;
  if (shared->is_mailbox(address) && !running->is_idle) {
    (is_write ? ranks[rank].bytes_written : ranks[rank].bytes_read) += sizeof(Pack);
  }
  return rank;
}

void thread_main() {
  Launch& launch = *running->launch;
  const u32 index = running->index, width = launch.threads_per_block;
  const Thread thread{index, launch.blocks * width, launch.blocks, index % width == 0};
  const auto kernel = launch.channel->at_sender ? all_reduce<AtSender> : all_reduce<AtReceiver>;
  kernel(*launch.channel, launch.call, thread, launch.sequences[index / width]);
  running->done = true;
}

void start(Launch& launch, const Scripted& step, const ChannelView& channel, u32 tag, bool full) {
  launch.step = &step;
  launch.channel = &channel;
  launch.input = launch.output = step.blank();
  launch.call = {launch.input.data(), launch.output.data(), step.num_bytes,
                 step.format,         step.two_shot,        tag};
  launch.after_failure = channel.status->failure != 0;
  launch.blocks = full ? step.num_bytes / sizeof(Pack) / kGpuBlockThreads + 1 : 1 + below(4);
  launch.threads_per_block = full ? kGpuBlockThreads : 1 + below(3);
  launch.sequences.resize(launch.blocks);
  launch.barriers.assign(launch.blocks, Barrier{launch.threads_per_block});
  for (u32 thread = 0; thread < launch.blocks * launch.threads_per_block; ++thread) {
    Fiber& fiber = *launch.alive.emplace_back(new Fiber);
    fiber.launch = &launch;
    fiber.barrier = &launch.barriers[thread / launch.threads_per_block];
    fiber.index = thread;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, sizeof fiber.stack};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, thread_main, 0);
  }
}

// Runs one thread for a while. True once the launch has ended and has been judged.
bool advance(Launch& launch) {
  if (const u32 count = launch.alive.size()) {
    // Low threads are favoured, so that a block can finish before another has begun.
    const auto fiber = launch.alive.begin() + (below(2) ? below(count) : below(1 + below(count)));
    running = fiber->get();
    swapcontext(&scheduler, &running->context);
    if (running->done) launch.alive.erase(fiber);
    return false;
  }
  if (!launch.channel->status->failure && !launch.step->is_answered_by(launch.output)) {
    verdict("wrong sum");
  }
  const u32 first_word = launch.output[0].word[0];
  if (launch.after_failure && (first_word & 0x7FFF) != 0x7FFF) verdict("no NaN after failing");
  return true;
}

int main(int, char** argv) {
  chance.seed(std::stoul(argv[1]) * 7919 + 1);
  const std::string event = argv[3];
  const bool traffic = event == "traffic";
  const Script script = read_script();
  const size_t calls = script.calls.size(), fateful = 2 + below(1 + calls / 2);
  const u64 deadline = traffic ? 1000 * kDeadlineSteps : kDeadlineSteps;
  const u32 probe_above = traffic ? std::stoul(argv[4]) : below(20);
  // Every run of some length crosses the wrap of the sequence number.
  shared = new InProcessChannel(script, argv[2][0] == '1', kSequencePeriod - 1 - below(20),
                                deadline * 1000, probe_above);
  const u32 overlap_odds = 1 + below(2) * below(300);
  bool struck = false;

  for (bool busy = true; busy; ++steps) {
    if (steps % 8 == 0) land([](const Store& store) { return store.due <= steps; });
    if (steps > 8 * deadline + 20'000 * calls) verdict("hang");
    const u32 index = below(kWorld);
    Rank& rank = ranks[index];
    if (below(1500) == 0 && !traffic) {
      rank.paused_until = std::max(rank.paused_until, steps + below(3000));
    }
    const bool due = index == kVictim && rank.next == fateful && !struck;

    if (steps >= rank.paused_until && rank.next < calls &&
        (rank.launches.empty() || (due && event == "overlap" && below(overlap_odds) == 0))) {
      if (due && event == "skip") ++rank.next;
      Launch& launch = rank.launches.emplace_back();
      start(launch, script.calls[rank.next], shared->views[index], rank.next + 1, traffic);
      ++rank.next;
      if (due && event == "size") launch.call.num_bytes += launch.call.num_bytes > 4 ? -4 : 4;
      if (due && event == "format") launch.call.format = (launch.call.format + 1) % 3;
      if (due && event == "schedule") launch.call.two_shot ^= 1;
      if (traffic && index == kVictim) {
        rank.paused_until = steps + std::stoul(argv[5]) * kWorld * launch.alive.size();
      }
      struck |= due && event != "kill" && event != "freeze";
    } else if (steps >= rank.paused_until && !rank.launches.empty()) {
      const auto launch = below(2) ? rank.launches.begin() : --rank.launches.end();
      if (advance(*launch)) rank.launches.erase(launch);
    }

    const bool stops = event == "kill" || event == "freeze";
    if (stops && !struck && index == kVictim && rank.next >= fateful && below(100) == 0) {
      struck = true;
      rank.paused_until = steps + 2 * deadline;
      if (event == "kill") rank = Rank{{}, calls};
    }
    busy = false;
    for (const Rank& any : ranks) busy |= any.next < calls || !any.launches.empty();
  }

  for (u32 rank = 0; rank < kWorld; ++rank) {
    const bool failed = shared->statuses[rank].failure != 0, calm = event == "none" || traffic;
    if (calm && failed) verdict("false alarm");
    // Two launches may happen to run one after the other, which is no fault.
    if (!calm && event != "overlap" && !failed && rank != kVictim) verdict("unnoticed");
  }
  if (traffic) std::printf("%llu %llu ", ranks[0].bytes_written, ranks[0].bytes_read);
  verdict("ok");
}
