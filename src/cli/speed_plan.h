// `plan --estimate`: how fast each cut would be on hosts like this one, and which to use.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/shared_flags.h"
#include "cli/train_flags.h"
#include "formats/json/json_file.h"
#include "infer/cache/cache_size.h"
#include "infer/speed/speed_estimate.h"

namespace shardlm {

struct CutEstimate {
  int hosts = 1;
  int stages = 1;
  SpeedEstimate speed;
  // On the host that needs the most.
  int64_t host_bytes = 0;
  bool fits = false;
};

// Of the cuts that fit, the one that would answer a prompt the soonest, unless a simpler one is
// nearly as fast. They are in rising order of hosts, and then of stages.
std::optional<size_t> recommend(const std::vector<CutEstimate>& cuts, int64_t prompt_tokens);

class SpeedPlan {
 public:
  void add_to(Flags& flags);

  // Throws InputError if flags for the estimate were given without asking for one.
  bool is_wanted() const;

  // Times this host, which takes a second or two.
  Json estimate(const ModelSpec& spec, WeightFormat format, const CutFlags& cut,
                KvDemand demand) const;

 private:
  bool is_wanted_ = false;
  // Gigabit Ethernet.
  double latency_ms_ = 0.1;
  double gigabits_per_s_ = 0.94;
  std::optional<int64_t> prompt_tokens_;
  std::optional<int> threads_;
  std::optional<Isa> isa_;
  FlagNames given_;
};

std::string describe_estimate(const Json& estimate);

}  // namespace shardlm
