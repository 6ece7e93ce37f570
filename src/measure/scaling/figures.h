// The figures that follow from a study's measurements, and the reports that are plain text.
#pragma once

#include <string>
#include <vector>

#include "measure/scaling/results.h"
#include "measure/table.h"

namespace shardlm {

// Of one measured cell.
struct Figures {
  const Cell* cell = nullptr;
  // The fewest ranks on which its strategy ran, against which the next two are taken.
  int baseline_ranks = 1;
  double speed_up = 0;
  double efficiency = 0;
  double step_s = 0;
  double tokens_per_s = 0;
  double communication_share = 0;
  // Of the rank that needed most.
  double peak_rss_mb = 0;
  double core_hours_per_million_tokens = 0;
};

// For the cells that have a measurement, in their order. They point into `results`.
std::vector<Figures> figures_of(const ScalingResults& results);

// Three significant digits, or more before the point.
std::string rounded(double value);
std::string as_percent(double share);

// A line with its speed, or its error.
std::string describe_cell(const Cell& cell);

// For people: a header, and a row for each of `figures`.
Table figures_table(const std::vector<Figures>& figures);

// What a reader should know before comparing the cells.
std::vector<std::string> caveats_of(const ScalingResults& results);

// These have a row for every cell, failed ones too.
std::string results_csv(const ScalingResults& results);
std::string results_json(const ScalingResults& results);

}  // namespace shardlm
