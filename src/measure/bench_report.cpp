#include "measure/bench_report.h"

#include <fmt/format.h>
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/version.h"
#include "comm/exchange.h"
#include "formats/json/json_file.h"
#include "measure/table.h"

namespace shardlm {
namespace {

template <class Format>
std::string join(const Json& list, std::string_view separator, const Format& format) {
  std::string text;
  for (const Json& item : list) {
    text += (text.empty() ? "" : std::string(separator)) + format(item);
  }
  return text;
}

// A list with an entry for each rank has spaces between them; a rank's cores have plus signs.
std::string as_cell(const Json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_array()) return value.dump();
  return join(value, " ", [](const Json& item) -> std::string {
    if (!item.is_array()) return item.dump();
    return item.empty() ? "unbound" : join(item, "+", [](const Json& core) { return core.dump(); });
  });
}

std::string as_csv(Json report) {
  const Json results = std::move(report["results"]);
  report.erase("results");
  Table table(1);
  for (const Json& result : results) {
    report.update(result);
    auto& row = table.emplace_back();
    for (const auto& [key, value] : report.items()) {
      if (table.size() == 2) table.front().push_back(key);
      row.push_back(as_cell(value));
    }
  }
  return format_csv(table);
}

// Nothing for one rank alone.
std::string traffic_table(const Json& report) {
  Table table{{"ranks", "stages", "batch", "phase", "collectives", "KiB received", "waiting ms"}};
  for (const Json& result : report["results"]) {
    if (result["ranks"] == 1) continue;
    for (const auto& [phase, prefix] : {std::pair{"prompt", "context"}, {"generate", "generate"}}) {
      const auto figure = [&](const char* name, double unit) {
        return fmt::format(
            "{:.2f}", result[fmt::format("{}_{}_per_token", prefix, name)].get<double>() / unit);
      };
      table.push_back({as_cell(result["ranks"]), as_cell(result["stages"]),
                       as_cell(result["batch_size"]), phase, figure("collectives", 1),
                       figure("bytes", 1024), figure("wait_ms", 1)});
    }
  }
  return table.size() == 1 ? "" : "\nFor each token and rank:\n\n" + format_table(table);
}

std::string as_table(const Json& report) {
  Table table{{"ranks", "batch", "first token ms", "token ms", "p95 ms", "prompt tok/s", "comm",
               "generate tok/s", "comm", "peak MiB", "threads", "cores"}};
  for (const Json& result : report["results"]) {
    const auto number = [&](const char* key, int decimals) {
      return fmt::format("{:.{}f}", result[key].get<double>(), decimals);
    };
    const auto percent = [&](const char* key) {
      return fmt::format("{:.0f}%", 100 * result[key].get<double>());
    };
    table.push_back(
        {as_cell(result["ranks"]), as_cell(result["batch_size"]), number("first_token_ms", 1),
         number("token_median_ms", 2), number("token_p95_ms", 2), number("context_tokens_per_s", 1),
         percent("context_communication_share"), number("generate_tokens_per_s", 1),
         percent("generate_communication_share"),
         join(result["peak_rss_mb"], " ",
              [](const Json& peak) { return fmt::format("{:.0f}", peak.get<double>()); }),
         as_cell(result["threads"]), as_cell(result["cores"])});
  }
  return fmt::format(
      "shardlm {}, {} in {} on {}\n{} tokens in, {} out; medians of {} after {} to warm up\n\n{}",
      program_version(), as_cell(report["model"]), as_cell(report["weights"]),
      as_cell(report["results"][0]["processor"]), as_cell(report["input_length"]),
      as_cell(report["output_length"]), as_cell(report["iterations"]), as_cell(report["warm_up"]),
      format_table(table) + traffic_table(report));
}

}  // namespace

std::string run_benchmarks(const Rank& rank, const OpenedModel& model,
                           const BenchmarkSettings& settings) {
  DecoderSettings decoder_settings = model.settings_for(rank);
  make_room_for(settings, decoder_settings);
  TpDecoder decoder = model.load(rank, decoder_settings);
  const auto threads = all_gather_values(rank.communicator, rank.placement.threads);
  const auto cores = all_gather_sequences(rank.communicator, rank.placement.cores);
  Json list = Json::array();
  for (const int64_t batch_size : settings.batch_sizes) {
    const BenchmarkResult result = run_benchmark(decoder, settings, batch_size);
    std::vector<double> peaks(result.peak_resident_bytes.size());
    std::ranges::transform(result.peak_resident_bytes, peaks.begin(), in_mebibytes);
    list.push_back({{"ranks", rank.communicator.size()},
                    {"stages", rank.stages},
                    {"batch_size", result.batch_size},
                    {"first_token_ms", result.first_token_ms},
                    {"token_median_ms", result.token_median_ms},
                    {"token_p95_ms", result.token_p95_ms},
                    {"context_tokens_per_s", result.context_tokens_per_s},
                    {"generate_tokens_per_s", result.generate_tokens_per_s},
                    {"context_communication_share", result.context_communication.share},
                    {"generate_communication_share", result.generate_communication.share},
                    {"context_collectives_per_token", result.context_communication.calls},
                    {"context_bytes_per_token", result.context_communication.received_bytes},
                    {"context_wait_ms_per_token", result.context_communication.wait_ms},
                    {"generate_collectives_per_token", result.generate_communication.calls},
                    {"generate_bytes_per_token", result.generate_communication.received_bytes},
                    {"generate_wait_ms_per_token", result.generate_communication.wait_ms},
                    {"peak_rss_mb", peaks},
                    {"processor", rank.device.description()},
                    {"threads", threads},
                    {"cores", cores}});
  }
  return list.dump();
}

std::string format_report(const OpenedModel& model, const BenchmarkSettings& settings,
                          std::span<const std::string> jobs, ReportStyle style) {
  Json report{{"version", program_version()},
              {"model", model.name},
              {"weights", name_of(model.format)},
              {"input_length", settings.input_length},
              {"output_length", settings.output_length},
              {"warm_up", settings.warm_up},
              {"iterations", settings.iterations}};
  for (const std::string& job : jobs) {
    for (const Json& result : Json::parse(job)) {
      report["results"].push_back(result);
    }
  }
  if (style == ReportStyle::table) return as_table(report);
  if (style == ReportStyle::csv) return as_csv(std::move(report));
  // A folder's name need not be UTF-8.
  return report.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace shardlm
