#include "measure/scaling/figures.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/json/json_file.h"
#include "measure/scaling/finding.h"
#include "runtime/console.h"

namespace shardlm {
namespace {

constexpr auto csv_columns = std::to_array<const char*>(
    {"strategy", "ranks", "step_s", "tokens_per_s", "speed_up", "efficiency", "baseline_ranks",
     "communication_share", "peak_rss_mb", "core_hours_per_million_tokens", "processor", "hosts",
     "shares_cores", "error"});

// The stored form, with the derived figures added to each cell.
Json with_figures(const ScalingResults& results) {
  Json report = parse_json(store_results(results), "the results");
  for (const Figures& figures : figures_of(results)) {
    report["results"][figures.cell - results.cells.data()].update(
        {{"speed_up", figures.speed_up},
         {"efficiency", figures.efficiency},
         {"baseline_ranks", figures.baseline_ranks},
         {"core_hours_per_million_tokens", figures.core_hours_per_million_tokens}});
  }
  return report;
}

std::string as_csv_cell(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  // One number plots in a spreadsheet, and a list does not.
  return value.is_array() ? std::ranges::max_element(value, std::less<>())->dump() : value.dump();
}

}  // namespace

std::vector<Figures> figures_of(const ScalingResults& results) {
  std::vector<Figures> all;
  const Cell* baseline = nullptr;
  for (const Cell& cell : results.cells) {
    if (!cell.measured) continue;
    if (baseline == nullptr || baseline->strategy != cell.strategy) baseline = &cell;
    const Measurement& measured = *cell.measured;
    // By throughput, which suits a growing batch and a fixed one alike.
    const double speed_up = measured.tokens_per_s / baseline->measured->tokens_per_s;
    const double cores = static_cast<double>(cell.ranks) * results.threads;
    all.push_back({.cell = &cell,
                   .baseline_ranks = baseline->ranks,
                   .speed_up = speed_up,
                   .efficiency = speed_up * baseline->ranks / cell.ranks,
                   .step_s = measured.step_s,
                   .tokens_per_s = measured.tokens_per_s,
                   .communication_share = measured.communication_share,
                   .peak_rss_mb = std::ranges::max(measured.peak_rss_mb),
                   .core_hours_per_million_tokens = cores * 1e6 / measured.tokens_per_s / 3600});
  }
  return all;
}

std::string rounded(double value) {
  const int magnitude = value > 0 ? static_cast<int>(std::floor(std::log10(value))) : 2;
  return fmt::format("{:.{}f}", value, std::max(0, 2 - magnitude));
}

std::string as_percent(double share) {
  return fmt::format("{:.0f}%", 100 * share);
}

std::string describe_cell(const Cell& cell) {
  const std::string outcome =
      cell.measured ? fmt::format("{} s a step, {} tokens/s", rounded(cell.measured->step_s),
                                  rounded(cell.measured->tokens_per_s))
                    : "failed: " + cell.error;
  return fmt::format("{} on {}: {}\n", name_of(cell.strategy), counted(cell.ranks, "rank"),
                     outcome);
}

Table figures_table(const std::vector<Figures>& figures) {
  Table table{{"strategy", "ranks", "step s", "tokens/s", "speed-up", "efficiency", "communication",
               "peak MiB", "core-h/M tokens"}};
  for (const Figures& row : figures) {
    table.push_back(
        {std::string(name_of(row.cell->strategy)),
         fmt::format("{}{}", row.cell->measured->shares_cores ? "*" : "", row.cell->ranks),
         rounded(row.step_s), rounded(row.tokens_per_s), fmt::format("{:.2f}", row.speed_up),
         as_percent(row.efficiency), as_percent(row.communication_share),
         fmt::format("{:.0f}", row.peak_rss_mb), rounded(row.core_hours_per_million_tokens)});
  }
  return table;
}

std::vector<std::string> caveats_of(const ScalingResults& results) {
  bool shares_cores = false;
  std::set<std::string> processors;
  std::set<int> baselines;
  for (const Figures& figures : figures_of(results)) {
    shares_cores = shares_cores || figures.cell->measured->shares_cores;
    processors.insert(figures.cell->measured->processor);
    baselines.insert(figures.baseline_ranks);
  }
  std::vector<std::string> caveats;
  if (shares_cores) {
    caveats.emplace_back(
        "* These runs had more threads than cores, so their times understate the strategy.");
  }
  if (processors.size() > 1) {
    caveats.push_back(
        fmt::format("The runs had unlike processors: {}.", fmt::join(processors, "; ")));
  }
  if (results.versions.size() > 1) {
    caveats.push_back(fmt::format("The runs had unlike versions: {}.", results.listed_versions()));
  }
  if (baselines.size() > 1) {
    caveats.emplace_back(
        "The strategies' smallest runs differ, so compare them by tokens/s and not by speed-up.");
  }
  return caveats;
}

std::string results_csv(const ScalingResults& results) {
  Table table{{csv_columns.begin(), csv_columns.end()}};
  const Json report = with_figures(results);
  for (const Json& cell : report["results"]) {
    auto& row = table.emplace_back();
    for (const char* column : csv_columns) {
      row.push_back(cell.contains(column) ? as_csv_cell(cell[column]) : "");
    }
  }
  return format_csv(table);
}

std::string results_json(const ScalingResults& results) {
  const ScalingFinding finding = finding_of(results);
  const Cell* best = finding.best;
  Json report = with_figures(results);
  report["finding"] = {{"strategy", best != nullptr ? Json(name_of(best->strategy)) : Json()},
                       {"ranks", best != nullptr ? Json(best->ranks) : Json()},
                       {"limit", name_of(finding.limit)},
                       {"text", finding.text}};
  return report.dump() + '\n';
}

}  // namespace shardlm
