#include "measure/scaling/page.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <set>

#include "measure/scaling/figures.h"
#include "measure/scaling/finding.h"
#include "runtime/console.h"

namespace shardlm {
namespace {

// The strategies' colours are Okabe and Ito's, which colour-blind readers can tell apart.
constexpr std::string_view style_sheet = R"(
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1b2230; --soft: #5d6778;
  --rule: #e3e6ec; --link: #0072b2 }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151b; --card: #1b2029; --ink: #e8ebf1; --soft: #9aa4b5; --rule: #2e3542;
    --link: #56b4e9 } }
.ddp { color: #0072b2 } .zero1 { color: #e69f00 } .zero2 { color: #009e73 }
.zero3 { color: #cc79a7 } .fsdp { color: #d55e00 }
body { margin: 0 auto; padding: 36px 20px; max-width: 1180px; background: var(--page);
  color: var(--ink); font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 28px; line-height: 1.25 } h2 { margin: 32px 0 10px; font-size: 18px }
a { color: var(--link) } p { margin: 6px 0 } p, dt, th, small { color: var(--soft) }
small { display: block; font-size: 13px }
.cards { display: grid; gap: 14px; margin: 18px 0;
  grid-template-columns: repeat(auto-fit, minmax(min(300px, 100%), 1fr)) }
.card { margin: 0; padding: 14px 16px; background: var(--card); border: 1px solid var(--rule);
  border-radius: 10px; break-inside: avoid }
.finding { margin: 16px 0 14px; border-left: 4px solid var(--link); color: var(--ink);
  font-size: 18px }
.card strong { display: block; font-size: 22px }
.legend { display: flex; flex-wrap: wrap; gap: 4px 22px; margin-top: 26px }
.swatch { width: 12px; height: 12px; margin-right: 7px }
.plot { display: block; width: 100%; margin-top: 8px }
.plot text { fill: var(--soft); font-size: 11.5px }
.grid { stroke: var(--rule) } .ideal { stroke: var(--soft); stroke-dasharray: 4 4 }
polyline { fill: none; stroke: currentColor; stroke-width: 2; stroke-linejoin: round }
.marker { fill: currentColor; stroke: currentColor; stroke-width: 1.4 }
.hollow { fill: var(--card) }
.scroll { overflow-x: auto; padding: 6px 16px }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 6px 10px; text-align: right; white-space: nowrap }
th { font-size: 13px; font-weight: 600 } tbody { border-top: 1px solid var(--rule) }
th:first-child, td:first-child { padding-left: 0; text-align: left }
td.error { text-align: left; white-space: normal; color: var(--soft); font-size: 13px }
dl { display: grid; gap: 10px 24px; grid-template-columns: repeat(auto-fill, minmax(230px, 1fr)) }
dt { font-size: 13px } dt::first-letter { text-transform: uppercase } dd { margin: 0 }
)";

enum class PlotScale {
  linear,
  percent,
  // Logarithmic like the ranks, so that the ideal is a straight line.
  speed_up,
};

// A line for each strategy over the rank counts, as inline SVG that the style sheet colours.
struct Plot {
  std::string_view title;
  std::string_view caption;
  double Figures::* value = nullptr;
  PlotScale scale = PlotScale::linear;
};

constexpr auto plots = std::to_array<Plot>(
    {{"Step time", "Seconds, the median after warm-up", &Figures::step_s},
     {"Speed-up", "Over the strategy's smallest run; dashed is ideal", &Figures::speed_up,
      PlotScale::speed_up},
     {"Efficiency", "Speed-up as a part of the ideal", &Figures::efficiency, PlotScale::percent},
     {"Communication", "The part of a step spent exchanging or waiting",
      &Figures::communication_share, PlotScale::percent},
     {"Memory", "Peak MiB of host memory, on the fullest rank", &Figures::peak_rss_mb},
     {"Cost", "Core-hours for a million tokens", &Figures::core_hours_per_million_tokens}});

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

// `figures` is not empty.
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

std::string as_html(std::string_view text) {
  std::string html;
  for (const char letter : text) {
    const bool is_markup = std::string_view("&<>\"'").find(letter) != std::string_view::npos;
    html += is_markup ? fmt::format("&#{};", int{letter}) : std::string(1, letter);
  }
  return html;
}

std::string data_url(std::string_view csv) {
  std::string url = "data:text/csv;charset=utf-8,";
  for (const unsigned char byte : csv) {
    url += std::isalnum(byte) != 0 ? std::string(1, byte) : fmt::format("%{:02X}", byte);
  }
  return url;
}

// With its marker, for a legend.
std::string labelled(StrategyKind strategy) {
  return fmt::format(
      R"(<svg class="swatch {0}" viewBox="-6 -6 12 12" aria-hidden="true"><path class="marker" d="{1}"/></svg>{0})",
      name_of(strategy), marker_paths.at(static_cast<size_t>(strategy)));
}

std::string highlights(const std::vector<Figures>& figures) {
  const auto card = [](std::string_view title, const Figures& best, double value,
                       std::string_view unit) {
    return fmt::format(
        "<div class=\"card\"><small>{}</small><strong>{} {}</strong>{} on {}</div>\n", title,
        rounded(value), unit, labelled(best.cell->strategy), counted(best.cell->ranks, "rank"));
  };
  const Figures fastest = std::ranges::max(figures, {}, &Figures::tokens_per_s);
  const Figures leanest = std::ranges::min(figures, {}, &Figures::peak_rss_mb);
  const Figures cheapest = std::ranges::min(figures, {}, &Figures::core_hours_per_million_tokens);
  return fmt::format("<div class=\"cards\">\n{}{}{}</div>\n",
                     card("Fastest", fastest, fastest.tokens_per_s, "tokens/s"),
                     card("Least memory for a rank", leanest, leanest.peak_rss_mb, "MiB"),
                     card("Cheapest, for a million tokens", cheapest,
                          cheapest.core_hours_per_million_tokens, "core-hours"));
}

std::string plot_cards(const std::vector<Figures>& figures) {
  std::string html = "<div class=\"legend\">";
  for (const Figures& point : figures) {
    if (point.cell->ranks != point.baseline_ranks) continue;
    html += fmt::format("<span>{}</span>", labelled(point.cell->strategy));
  }
  if (std::ranges::any_of(
          figures, [](const Figures& point) { return point.cell->measured->shares_cores; })) {
    html += "<span>hollow: more threads than cores</span>";
  }
  html += "</div>\n<div class=\"cards\">\n";
  for (const Plot& plot : plots) {
    html += fmt::format(
        "<figure class=\"card\"><figcaption><b>{}</b><small>{}</small></figcaption>{}</figure>\n",
        plot.title, plot.caption, draw_plot(plot, figures));
  }
  return html + "</div>\n";
}

std::string runs_table(const ScalingResults& results, const std::vector<Figures>& figures) {
  const Table table = figures_table(figures);
  std::string html = fmt::format("<div class=\"card scroll\"><table>\n<thead><tr><th>{}</tr>\n",
                                 fmt::join(table.front(), "<th>"));
  auto row = table.begin();
  std::set<StrategyKind> begun;
  for (const Cell& cell : results.cells) {
    const bool is_first = begun.insert(cell.strategy).second;
    html += is_first ? "<tbody><tr><td>" + labelled(cell.strategy) : "<tr><td>";
    if (cell.measured) {
      ++row;
      html += fmt::format("<td>{}</tr>\n", fmt::join(row->begin() + 1, row->end(), "<td>"));
    } else {
      html += fmt::format("<td>{}<td class=\"error\" colspan=\"{}\">Failed: {}</tr>\n", cell.ranks,
                          table.front().size() - 2, as_html(cell.error));
    }
  }
  return html + "</table></div>\n";
}

std::string job_list(const ScalingResults& results) {
  auto entries = results.job;
  if (!results.versions.empty()) entries.emplace_back("version", results.listed_versions());
  std::set<std::string> processors;
  int most_hosts = 0;
  for (const Cell& cell : results.cells) {
    if (!cell.measured) continue;
    processors.insert(cell.measured->processor);
    most_hosts = std::max(most_hosts, cell.measured->hosts);
  }
  if (most_hosts > 0) {
    entries.emplace_back("processor", fmt::to_string(fmt::join(processors, "; ")));
    entries.emplace_back("hosts", most_hosts == 1 ? "1" : fmt::format("up to {}", most_hosts));
  }
  std::string html = "<dl class=\"card\">\n";
  for (auto& [name, value] : entries) {
    std::ranges::replace(name, '_', ' ');
    html += fmt::format("<div><dt>{}<dd>{}</div>\n", as_html(name), as_html(value));
  }
  return html + "</dl>\n";
}

}  // namespace

std::string results_page(const ScalingResults& results) {
  const std::vector<Figures> figures = figures_of(results);
  std::string caveats;
  for (const std::string& caveat : caveats_of(results)) {
    caveats += fmt::format("<p>{}</p>\n", as_html(caveat));
  }
  return fmt::format(
      R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{model}: scaling of training</title>
<style>{style}</style>
<h1>{model}</h1>
<p class="card finding">{finding}</p>
<p>{kind}</p>
{plots}<h2>Every run</h2>
{table}{caveats}<p><a download="results.csv" href="{csv}">Download as CSV</a></p>
<h2>The job</h2>
{job}</html>
)",
      fmt::arg("model", as_html(results.model)), fmt::arg("style", style_sheet),
      fmt::arg("finding", as_html(finding_of(results).text)),
      fmt::arg("kind", results.is_weak
                           ? "Weak scaling of training: the batch grows with the ranks."
                           : "Strong scaling of training: more ranks share the same batch."),
      fmt::arg("plots", figures.empty() ? "" : highlights(figures) + plot_cards(figures)),
      fmt::arg("table", runs_table(results, figures)), fmt::arg("caveats", caveats),
      fmt::arg("csv", data_url(results_csv(results))), fmt::arg("job", job_list(results)));
}

}  // namespace shardlm
