#include "measure/scaling/results.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/error.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

constexpr int64_t format_version = 1;
constexpr std::string_view version_separator = "; ";
constexpr Limits<double> positive{1e-12, 1e12};
constexpr Limits<int64_t> count_limits{1, 1'000'000};

Json store_cell(const Cell& cell) {
  Json stored{{"strategy", name_of(cell.strategy)}, {"ranks", cell.ranks}};
  if (const auto& measured = cell.measured) {
    stored.update({{"step_s", measured->step_s},
                   {"tokens_per_s", measured->tokens_per_s},
                   {"communication_share", measured->communication_share},
                   {"peak_rss_mb", measured->peak_rss_mb},
                   {"processor", measured->processor},
                   {"hosts", measured->hosts},
                   {"shares_cores", measured->shares_cores}});
  } else {
    stored["error"] = cell.error;
  }
  return stored;
}

Cell load_cell(const Json& stored, std::string_view where) {
  const JsonObject fields = JsonObject::parse(stored.dump(), where);
  const auto* strategy = std::ranges::find(all_strategies, fields.get<std::string>("strategy"),
                                           [](StrategyKind kind) { return name_of(kind); });
  if (strategy == all_strategies.end()) fields.refuse("strategy", "there is no such strategy");
  Cell cell{*strategy, static_cast<int>(fields.get("ranks", count_limits))};
  if (fields.has("error")) {
    cell.error = fields.get<std::string>("error");
    return cell;
  }
  const auto is_size = [](const Json& peak) { return peak >= 0 && peak <= positive.most; };
  if (!fields.is_list("peak_rss_mb") || std::ssize(stored["peak_rss_mb"]) != cell.ranks ||
      !std::ranges::all_of(stored["peak_rss_mb"], is_size)) {
    fields.fail("peak_rss_mb", "must have a size for each rank");
  }
  cell.measured = {.step_s = fields.get("step_s", positive),
                   .tokens_per_s = fields.get("tokens_per_s", positive),
                   .communication_share = fields.get<double>("communication_share", {0, 1}),
                   .peak_rss_mb = stored["peak_rss_mb"].get<std::vector<double>>(),
                   .processor = fields.get<std::string>("processor"),
                   .hosts = static_cast<int>(fields.get("hosts", count_limits)),
                   .shares_cores = fields.get<bool>("shares_cores")};
  return cell;
}

// Returns whether that adds a measurement.
bool add_cell(std::vector<Cell>& cells, const Cell& cell) {
  const auto place = std::ranges::lower_bound(cells, cell.key(), {}, &Cell::key);
  if (place == cells.end() || place->key() != cell.key()) {
    cells.insert(place, cell);
  } else if (!place->measured) {
    *place = cell;
  } else {
    return false;
  }
  return cell.measured.has_value();
}

std::string value_of(const ScalingResults& results, const std::string& name) {
  const auto found =
      std::ranges::find_if(results.job, [&](const auto& entry) { return entry.first == name; });
  return found == results.job.end() ? "unset" : printable(found->second);
}

// Whether they may describe the same files and flags, as the first release and a later one read
// them.
bool is_read_anew(std::string one, std::string other) {
  if (one.ends_with(second_reading_mark)) std::swap(one, other);
  if (one.ends_with(second_reading_mark) || !other.ends_with(second_reading_mark)) return false;
  const auto without_tokens = [](std::string text) {
    constexpr std::string_view checksum = "checksum 01234567";
    const size_t end = text.find("checksum ");
    const size_t begin = text.find(',');
    return end == std::string::npos || begin > end
               ? text
               : text.erase(begin, end + checksum.size() - begin);
  };
  return without_tokens(one).append(second_reading_mark) == without_tokens(other);
}

// Nothing if the jobs are alike.
std::optional<std::string> first_difference(const ScalingResults& one,
                                            const ScalingResults& other) {
  for (const ScalingResults* side : {&one, &other}) {
    for (const auto& [name, value] : side->job) {
      if (value_of(one, name) == value_of(other, name)) continue;
      if (name == "data" && is_read_anew(value_of(one, name), value_of(other, name))) continue;
      return fmt::format("{}: '{}' against '{}'", printable(name), value_of(one, name),
                         value_of(other, name));
    }
  }
  return std::nullopt;
}

}  // namespace

const Cell* ScalingResults::find(const Cell& cell) const {
  const auto found = std::ranges::find(cells, cell.key(), &Cell::key);
  return found == cells.end() ? nullptr : &*found;
}

bool ScalingResults::has_measurements() const {
  return std::ranges::any_of(cells, [](const Cell& cell) { return cell.measured.has_value(); });
}

std::string ScalingResults::listed_versions() const {
  return fmt::to_string(fmt::join(versions, version_separator));
}

std::string store_results(const ScalingResults& results) {
  Json stored{{"format", format_version},   {"model", results.model}, {"weak", results.is_weak},
              {"threads", results.threads}, {"job", Json::object()},  {"results", Json::array()}};
  for (const auto& [name, value] : results.job) {
    stored["job"][name] = value;
  }
  if (!results.versions.empty()) stored["job"]["version"] = results.listed_versions();
  for (const Cell& cell : results.cells) {
    stored["results"].push_back(store_cell(cell));
  }
  // A folder's name need not be UTF-8.
  return stored.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

ScalingResults load_results(std::string_view text, std::string_view where) {
  const JsonObject fields = JsonObject::parse(text, where);
  if (fields.get<int64_t>("format") != format_version) {
    fields.refuse("format",
                  fmt::format("this shardlm reads only {}. Use a newer one", format_version));
  }
  ScalingResults results{.model = fields.get<std::string>("model"),
                         .is_weak = fields.get<bool>("weak"),
                         .threads = static_cast<int>(fields.get("threads", count_limits)),
                         .job = fields.get<JsonObject>("job").members<std::string>()};
  const auto listed = std::ranges::find(results.job, "version", &JobEntry::first);
  if (listed != results.job.end()) {
    for (const auto version : std::views::split(listed->second, version_separator)) {
      results.versions.emplace(version.begin(), version.end());
    }
    results.job.erase(listed);
  }
  if (!fields.is_list("results")) fields.fail("results", "must be a list");
  const Json stored = parse_json(text, where);
  for (const Json& cell : stored["results"]) {
    add_cell(results.cells, load_cell(cell, where));
  }
  return results;
}

void merge_results(ScalingResults& results, const ScalingResults& more, std::string_view where) {
  const std::optional<std::string> difference = first_difference(results, more);
  if (difference && !results.has_measurements()) {
    // Nothing but the failures of another job is lost.
    results = more;
  } else if (difference) {
    throw InputError(
        "{}: the jobs differ, so their results cannot share a report ({}). Use the same flags, or "
        "another --output",
        where, *difference);
  }
  if (!results.has_measurements()) results.versions = more.versions;
  for (const Cell& cell : more.cells) {
    if (add_cell(results.cells, cell))
      results.versions.insert(more.versions.begin(), more.versions.end());
  }
}

}  // namespace shardlm
