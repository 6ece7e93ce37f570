// What to change about a job's ranks and links, from a survey of them.
#pragma once

#include <string>
#include <vector>

#include "measure/doctor/survey.h"

namespace shardlm {

struct Advice {
  // For scripts: "unlike_speeds".
  std::string topic;
  std::string text;
};

// At most one for each topic, however many hosts it concerns. Empty if all is well.
std::vector<Advice> advise(const Survey& survey);

}  // namespace shardlm
