// A study's report as one HTML page, with no script and nothing to fetch.
#pragma once

#include <string>

#include "measure/scaling/results.h"

namespace shardlm {

std::string results_page(const ScalingResults& results);

}  // namespace shardlm
