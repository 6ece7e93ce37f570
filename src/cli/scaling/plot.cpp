#include "cli/scaling/plot.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <set>

namespace shardlm {
namespace {

constexpr double plot_width = 360;
constexpr double plot_height = 236;
// The edges of the area that holds the lines.
constexpr double left_edge = 50;
constexpr double right_edge = plot_width - 4;
constexpr double top_edge = 12;
constexpr double bottom_edge = plot_height - 40;
constexpr double side_margin = 20;
constexpr double least_label_gap = 26;

// Shapes tell the strategies apart where colours do not. Each is drawn around the origin.
constexpr std::array<std::string_view, all_strategies.size()> marker_paths{
    "M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0z", "M-3.5-3.5h7v7h-7z", "M0-4.5l4.5 8h-9z",
    "M0 4.5l4.5-8h-9z", "M0-5l5 5-5 5-5-5z"};

struct Axis {
  // Rising. The first and the last are its ends.
  std::vector<double> ticks;
  bool is_logarithmic = false;
  double start = 0;
  double end = 0;

  double position(double value) const {
    const auto scaled = [this](double each) { return is_logarithmic ? std::log(each) : each; };
    const double span = scaled(ticks.back()) - scaled(ticks.front());
    const double part = span > 0 ? (scaled(value) - scaled(ticks.front())) / span : 0.5;
    return start + part * (end - start);
  }
};

// From 0, in at most five steps of 1, 2 or 5 times a power of ten.
std::vector<double> round_ticks(double most) {
  const double power = std::pow(10, std::floor(std::log10(most / 5)));
  double step = 10 * power;
  for (const double factor : {5, 2, 1}) {
    if (5 * factor * power >= most) step = factor * power;
  }
  std::vector<double> ticks{0};
  while (ticks.back() < most) {
    ticks.push_back(step * static_cast<double>(ticks.size()));
  }
  return ticks;
}

std::vector<double> doubling_ticks(double least, double most) {
  const double factor = most / least > 64 ? 4 : 2;
  std::vector<double> ticks{1};
  while (ticks.front() > least) {
    ticks.insert(ticks.begin(), ticks.front() / factor);
  }
  while (ticks.back() < most) {
    ticks.push_back(ticks.back() * factor);
  }
  return ticks;
}

Axis rank_axis(const std::vector<Figures>& figures) {
  std::set<double> counts;
  for (const Figures& point : figures) {
    counts.insert(point.cell->ranks);
  }
  return {{counts.begin(), counts.end()}, true, left_edge + side_margin, right_edge - side_margin};
}

Axis value_axis(const Plot& plot, const std::vector<Figures>& figures, const Axis& ranks) {
  const auto [lowest, highest] = std::ranges::minmax(figures, {}, plot.value);
  const double most = highest.*plot.value;
  if (plot.scale == PlotScale::speed_up) {
    const double ideal = ranks.ticks.back() / ranks.ticks.front();
    return {doubling_ticks(lowest.*plot.value, std::max({most, ideal, 2.0})), true, bottom_edge,
            top_edge};
  }
  const double least_top = plot.scale == PlotScale::percent ? 0.05 : 1e-9;
  return {round_ticks(std::max(most, least_top)), false, bottom_edge, top_edge};
}

std::string tick_label(double value, PlotScale scale) {
  if (scale == PlotScale::percent) return as_percent(value);
  return fmt::format("{:g}{}", value, scale == PlotScale::speed_up ? "&times;" : "");
}

std::string draw_axes(const Axis& ranks, const Axis& values, PlotScale scale) {
  std::string svg;
  for (const double tick : values.ticks) {
    const double y = values.position(tick);
    svg += fmt::format(
        R"(<path class="grid" d="M{} {:.1f}H{}"/><text x="{}" y="{:.1f}" text-anchor="end">{}</text>)",
        left_edge, y, right_edge, left_edge - 7, y + 4, tick_label(tick, scale));
  }
  const auto centred = [](double x, double y, const auto& text) {
    return fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{}</text>)", x, y, text);
  };
  double last_x = 0;
  for (const double tick : ranks.ticks) {
    if (ranks.position(tick) < last_x + least_label_gap) continue;
    last_x = ranks.position(tick);
    svg += centred(last_x, bottom_edge + 18, tick);
  }
  return svg + centred((left_edge + right_edge) / 2, bottom_edge + 35, "ranks");
}

std::string draw_ideals(const std::vector<Figures>& figures, const Axis& ranks,
                        const Axis& values) {
  std::set<int> baselines;
  std::string svg;
  for (const Figures& point : figures) {
    if (!baselines.insert(point.baseline_ranks).second) continue;
    svg += fmt::format(R"(<path class="ideal" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)",
                       ranks.position(point.baseline_ranks), values.position(1), ranks.end,
                       values.position(ranks.ticks.back() / point.baseline_ranks));
  }
  return svg;
}

std::string draw_series(const Plot& plot, StrategyKind strategy,
                        const std::vector<Figures>& figures, const Axis& ranks,
                        const Axis& values) {
  std::string points;
  std::string markers;
  for (const Figures& point : figures) {
    if (point.cell->strategy != strategy) continue;
    const double value = point.*plot.value;
    const std::string place =
        fmt::format("{:.1f},{:.1f}", ranks.position(point.cell->ranks), values.position(value));
    points += place + ' ';
    markers += fmt::format(
        R"svg(<path class="marker{}" transform="translate({})" d="{}"><title>{} on {}: {}</title></path>)svg",
        point.cell->measured->shares_cores ? " hollow" : "", place,
        marker_paths.at(static_cast<size_t>(strategy)), name_of(strategy), point.cell->ranks,
        plot.scale == PlotScale::percent ? as_percent(value) : rounded(value));
  }
  if (points.empty()) return "";
  return fmt::format("\n<g class=\"{}\"><polyline points=\"{}\"/>{}</g>", name_of(strategy), points,
                     markers);
}

}  // namespace

std::string draw_plot(const Plot& plot, const std::vector<Figures>& figures) {
  const Axis ranks = rank_axis(figures);
  const Axis values = value_axis(plot, figures, ranks);
  std::string svg =
      fmt::format(R"(<svg class="plot" viewBox="0 0 {} {}" role="img" aria-label="{}">)",
                  plot_width, plot_height, plot.title);
  svg += draw_axes(ranks, values, plot.scale);
  if (plot.scale == PlotScale::speed_up) svg += draw_ideals(figures, ranks, values);
  for (const StrategyKind strategy : all_strategies) {
    svg += draw_series(plot, strategy, figures, ranks, values);
  }
  return svg + "</svg>";
}

std::string draw_swatch(StrategyKind strategy) {
  return fmt::format(
      R"(<svg class="swatch {}" viewBox="-6 -6 12 12" aria-hidden="true"><path class="marker" d="{}"/></svg>)",
      name_of(strategy), marker_paths.at(static_cast<size_t>(strategy)));
}

}  // namespace shardlm
