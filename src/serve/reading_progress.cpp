#include "serve/reading_progress.h"

#include <fmt/format.h>

namespace shardlm::serve {

std::vector<std::string> ReadingProgress::report(const Scheduler::Sequences& sequences,
                                                 double step_s) {
  constexpr double interval_s = 5;
  std::vector<std::string> lines;
  std::map<SequenceId, Since> going_on;
  for (const auto& [id, sequence] : sequences) {
    const int64_t left = sequence.prompt_length - sequence.cached;
    if (!sequence.reused || left <= 0) continue;
    const auto known = readings_.find(id);
    Since since = known == readings_.end() ? Since{*sequence.reused} : known->second;
    since.seconds += step_s;
    if (since.seconds >= interval_s) {
      const double rate = static_cast<double>(sequence.cached - since.cached) / since.seconds;
      // One that only waits for its turn has nothing to tell.
      if (rate > 0) {
        lines.push_back(fmt::format(
            "reading a prompt: {} of {} tokens, {:.0f} tokens/s, about {:.0f} s to go",
            sequence.cached, sequence.prompt_length, rate, static_cast<double>(left) / rate));
      }
      since = {sequence.cached};
    }
    going_on.emplace(id, since);
  }
  readings_ = std::move(going_on);
  return lines;
}

}  // namespace shardlm::serve
