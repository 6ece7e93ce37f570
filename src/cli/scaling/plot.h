// A line for each strategy over the rank counts, as inline SVG. The page's style sheet colours it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cli/scaling/figures.h"

namespace shardlm {

enum class PlotScale {
  linear,
  percent,
  // Logarithmic like the ranks, so that the ideal is a straight line.
  speed_up,
};

struct Plot {
  std::string_view title;
  std::string_view caption;
  double Figures::* value = nullptr;
  PlotScale scale = PlotScale::linear;
};

// `figures` is not empty.
std::string draw_plot(const Plot& plot, const std::vector<Figures>& figures);

// The strategy's marker, for a legend.
std::string draw_swatch(StrategyKind strategy);

}  // namespace shardlm
