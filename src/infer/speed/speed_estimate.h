// Estimates how fast like hosts would run one sequence, from a host's rates and their link's.
#pragma once

#include "comm/link_speed.h"
#include "device/storage.h"
#include "model/spec.h"

namespace shardlm {

// As SpeedTrial measures them.
struct HostRates {
  double products_per_s = 0;
  double read_bytes_per_s = 0;
  double inputs_per_s = 0;
  double attention_products_per_s = 0;
};

// One rank on each host, with equal shares.
struct Cluster {
  int hosts = 1;
  int stages = 1;
  HostRates rates;
  LinkSpeed link;
};

struct SpeedEstimate {
  double prompt_tokens_per_s = 0;
  // Right after that prompt.
  double generate_tokens_per_s = 0;
};

SpeedEstimate estimate_speed(const ModelSpec& spec, WeightFormat format, const Cluster& cluster,
                             int64_t prompt_tokens);

}  // namespace shardlm
