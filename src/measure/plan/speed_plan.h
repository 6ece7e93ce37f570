// `plan --estimate`: how fast each cut would be on hosts like this one, and which to use.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "formats/json/json_file.h"
#include "infer/cache/cache_size.h"
#include "infer/speed/speed_estimate.h"
#include "runtime/rank.h"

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

struct EstimateSettings {
  // Gigabit Ethernet.
  double latency_ms = 0.1;
  double gigabits_per_s = 0.94;
  std::optional<int64_t> prompt_tokens;
  std::optional<int> threads;
  std::optional<Isa> isa;
};

// Times this host, which takes a second or two.
Json estimate_cuts(const ModelSpec& spec, WeightFormat format, const CutSettings& cut,
                   KvDemand demand, const EstimateSettings& settings);

std::string describe_estimate(const Json& estimate);

}  // namespace shardlm
