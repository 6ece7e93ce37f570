// Tells how far each long prompt has been read, so that a wait of minutes does not look like a
// hang.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "infer/schedule/scheduler.h"

namespace shardlm::serve {

class ReadingProgress {
 public:
  // After a step that took so long. Returns a line for each prompt that has had none for 5 s.
  std::vector<std::string> report(const Scheduler::Sequences& sequences, double step_s);

 private:
  struct Since {
    int64_t cached = 0;
    double seconds = 0;
  };

  // The last line, or the start.
  std::map<SequenceId, Since> readings_;
};

}  // namespace shardlm::serve
