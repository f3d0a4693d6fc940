// The CPU build, with a thread for each rank. It needs no Python, so it runs under qemu.
#include <thread>

#include "host.cpp"
#include "script.h"

int main() {
  const Script script = read_script();
  for (const bool at_sender : {false, true}) {
    InProcessChannel shared(script, at_sender, kSequencePeriod - 16, 60'000'000'000, 100);
    std::vector<std::thread> ranks;
    for (u32 rank = 0; rank < kWorld; ++rank) {
      ranks.emplace_back([&, rank] {
        u32 tag = 0;
        for (const Scripted& step : script.calls) {
          std::vector<Pack> output = step.blank();
          const Call call{step.terms[rank].data(), output.data(), step.num_bytes, step.format,
                          step.two_shot,           ++tag};
          ds4_all_reduce(&shared.views[rank], &call);
          if (shared.statuses[rank].failure) verdict("false alarm");
          if (!step.is_answered_by(output)) verdict("wrong sum");
        }
      });
    }
    for (std::thread& rank : ranks) rank.join();
  }
  verdict("ok");
}
