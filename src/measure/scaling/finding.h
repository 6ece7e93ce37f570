// What a study comes to: the run to use, and what keeps more ranks from being faster.
#pragma once

#include <string>
#include <string_view>

#include "measure/scaling/results.h"

namespace shardlm {

enum class ScalingLimit {
  // It still scales at the most ranks on which it was measured.
  none,
  communication,
  shared_cores,
  // The rows do not go round, or not evenly.
  batch,
  // The ranks compute more slowly than fewer did, their waits aside.
  computation,
  // A larger run failed, for that or for another reason.
  memory,
  failure,
  // There is no other run to compare it with, or only one on another processor.
  unknown,
};

std::string_view name_of(ScalingLimit limit);

struct ScalingFinding {
  // Points into the results. Null if no run finished.
  const Cell* best = nullptr;
  ScalingLimit limit = ScalingLimit::unknown;
  // One sentence.
  std::string text;
};

ScalingFinding finding_of(const ScalingResults& results);

}  // namespace shardlm
