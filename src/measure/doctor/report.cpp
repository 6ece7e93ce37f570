#include "measure/doctor/report.h"

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "formats/json/json_file.h"
#include "measure/doctor/advice.h"
#include "measure/table.h"

namespace shardlm {
namespace {

double in_gigabits(double bytes) {
  return 8 * bytes / 1e9;
}

double gflop_per_s(const RankSurvey& rank) {
  return 2 * rank.products_per_s / 1e9;
}

std::string_view transport_of(const Survey& survey, const LinkSurvey& link) {
  if (!survey.crosses_hosts(link)) return "shared memory";
  // RDMA passes by the counters, as does MPI between containers that it finds on one machine.
  return link.carriers[0] || link.carriers[1] ? "sockets" : "not sockets";
}

// With this job's hosts and its slowest link, if there is one to estimate for.
std::optional<std::string> plan_line(const Survey& survey) {
  const std::optional<LinkSpeed> link = survey.slowest_link();
  if (!link || !survey.is_on_cpus) return std::nullopt;
  int threads = 0;
  for (const RankSurvey& rank : survey.ranks) {
    if (rank.host == 0) threads += rank.threads;
  }
  return fmt::format(
      "shardlm plan --estimate --ranks {} --threads {} --isa {} --latency {:.3g} --bandwidth "
      "{:.3g}",
      survey.hosts().size(), threads, survey.ranks.front().processor, 1e3 * link->latency_s,
      in_gigabits(link->bytes_per_s));
}

Json link_as_json(const Survey& survey, const LinkSurvey& link) {
  Json ends = Json::array();
  for (const std::optional<NetworkInterface>& end : link.carriers) {
    if (!end) {
      ends.push_back(nullptr);
      continue;
    }
    const double speed = static_cast<double>(end->megabits_per_s) / 1000;
    ends.push_back(
        {{"name", end->name}, {"gbit_per_s", speed > 0 ? Json(speed) : Json()}, {"mtu", end->mtu}});
  }
  return {{"ranks", link.ranks},
          {"transport", transport_of(survey, link)},
          {"interfaces", ends},
          {"latency_ms", 1e3 * link.speed.latency_s},
          {"gbit_per_s", in_gigabits(link.speed.bytes_per_s)}};
}

std::string describe_ranks(const Survey& survey) {
  Table table{
      {"rank", "host", "cores", "threads", "processor", "free MiB", "GFLOP/s", "read GB/s"}};
  for (const RankSurvey& rank : survey.ranks) {
    const std::string_view best = name_of(rank.best_isa);
    const bool is_held_back = survey.is_on_cpus && rank.processor != best;
    table.push_back(
        {std::to_string(table.size() - 1), rank.host_name, std::to_string(rank.cores.size()),
         std::to_string(rank.threads),
         is_held_back ? fmt::format("{} (has {})", rank.processor, best) : rank.processor,
         std::to_string(rank.memory_bytes / mebibyte), fmt::format("{:.0f}", gflop_per_s(rank)),
         fmt::format("{:.1f}", rank.read_bytes_per_s / 1e9)});
  }
  return format_table(table);
}

std::string describe_interfaces(const LinkSurvey& link) {
  std::vector<std::string> ends;
  for (const std::optional<NetworkInterface>& end : link.carriers) {
    if (!end) continue;
    const double speed = static_cast<double>(end->megabits_per_s) / 1000;
    const std::string text = fmt::format(
        "{} ({}MTU {})", end->name, speed > 0 ? fmt::format("{:g} Gbit/s, ", speed) : "", end->mtu);
    if (ends.empty() || ends.back() != text) ends.push_back(text);
  }
  return ends.empty() ? "none" : fmt::format("{}", fmt::join(ends, " to "));
}

std::string describe_links(const Survey& survey) {
  Table table{{"ranks", "transport", "interface", "latency ms", "Gbit/s"}};
  for (const LinkSurvey& link : survey.links) {
    table.push_back({fmt::format("{} and {}", link.ranks[0], link.ranks[1]),
                     std::string(transport_of(survey, link)), describe_interfaces(link),
                     fmt::format("{:.4f}", 1e3 * link.speed.latency_s),
                     fmt::format("{:.2f}", in_gigabits(link.speed.bytes_per_s))});
  }
  return format_table(table);
}

}  // namespace

std::string survey_as_text(const Survey& survey) {
  std::string text = describe_ranks(survey);
  if (!survey.links.empty()) text += '\n' + describe_links(survey);
  const std::vector<Advice> all_advice = advise(survey);
  text += all_advice.empty() ? "\nNothing to change.\n" : "\nWhat to change:\n";
  for (const Advice& advice : all_advice) {
    text += fmt::format("- {}\n", advice.text);
  }
  if (const std::optional<std::string> line = plan_line(survey)) {
    text += fmt::format("\nTo estimate a model's speed over these links, add --model to:\n  {}\n",
                        *line);
  }
  return text;
}

std::string survey_as_json(const Survey& survey) {
  Json report{{"ranks", Json::array()}, {"links", Json::array()}, {"advice", Json::array()}};
  for (const RankSurvey& rank : survey.ranks) {
    report["ranks"].push_back({{"rank", report["ranks"].size()},
                               {"host", rank.host_name},
                               {"allowed_cores", rank.cores.size()},
                               {"threads", rank.threads},
                               {"processor", rank.processor},
                               {"best_isa", name_of(rank.best_isa)},
                               {"free_mb", in_mebibytes(rank.memory_bytes)},
                               {"gflop_per_s", gflop_per_s(rank)},
                               {"read_gb_per_s", rank.read_bytes_per_s / 1e9}});
  }
  for (const LinkSurvey& link : survey.links) {
    report["links"].push_back(link_as_json(survey, link));
  }
  for (const Advice& advice : advise(survey)) {
    report["advice"].push_back({{"topic", advice.topic}, {"text", advice.text}});
  }
  // Names of hosts and interfaces are bytes, not always UTF-8.
  return report.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace shardlm
