#include "measure/plan/speed_plan.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "infer/speed/device_speed.h"
#include "measure/table.h"
#include "runtime/host_cpus.h"
#include "runtime/model.h"

namespace shardlm {
namespace {

// As in `bench`.
constexpr int64_t default_prompt_tokens = 512;
constexpr int64_t reply_tokens = 128;
// Far more than the caches of most processors.
constexpr int64_t most_read_bytes = 512 * mebibyte;

HostRates time_host(Device& device, int threads, const ModelSpec& spec, WeightFormat format) {
  const std::unique_ptr<Communicator> alone = single_communicator();
  SpeedTrial trial(*alone, device, threads, format);
  const WeightLayout weights = lay_out_weights(spec, format, {});
  const AttentionWeights* const attention = weights.first_attention();
  // A model of recurrent layers alone still needs a rate for their products.
  const AttentionSpec typical{.query_heads = 8, .kv_heads = 2, .head_dim = 128};
  return {.products_per_s = trial.products_per_s(),
          .read_bytes_per_s = trial.read_bytes_per_s(std::min(weights.bytes, most_read_bytes)),
          .inputs_per_s = trial.inputs_per_s(),
          .attention_products_per_s = trial.attention_products_per_s(
              attention != nullptr ? attention->spec : typical, weights.kv_dtype)};
}

int64_t most_host_bytes(const ModelSpec& spec, WeightFormat format, const Cluster& cluster,
                        CacheSize cache) {
  const std::vector<double> shares(cluster.hosts, 1.0);
  int64_t most = 0;
  for (int rank = 0; rank < cluster.hosts; ++rank) {
    const WeightLayout weights =
        lay_out_weights(spec, format, partition_of(rank, shares, cluster.stages));
    const RankMemory memory = plan_rank_memory(spec, weights, default_step_limits(true), true);
    most = std::max(most, memory.total_bytes(cache));
  }
  return most;
}

// One host, and all of them in stages of equal size or as --stages says.
std::vector<CutEstimate> cuts_to_compare(const CutSettings& cut, int64_t layers) {
  std::vector<CutEstimate> cuts(1);
  const int hosts = cut.ranks.value_or(1);
  for (int stages = 1; stages <= hosts && hosts > 1; ++stages) {
    if (stages == cut.stages || (hosts % stages == 0 && stages <= layers)) {
      cuts.push_back({.hosts = hosts, .stages = stages});
    }
  }
  return cuts;
}

double answer_seconds(const CutEstimate& cut, int64_t prompt_tokens) {
  return (static_cast<double>(prompt_tokens) / cut.speed.prompt_tokens_per_s) +
         (reply_tokens / cut.speed.generate_tokens_per_s);
}

std::string name_of_cut(const Json& cut) {
  if (cut["hosts"] == 1) return "none";
  return cut["stages"] == 1 ? "rows" : fmt::format("--stages {}", cut["stages"].get<int>());
}

std::string describe_recommendation(const Json& estimate) {
  const Json& cuts = estimate["cuts"];
  const auto best =
      std::ranges::find_if(cuts, [](const Json& cut) { return cut["recommended"] == true; });
  if (best == cuts.end()) {
    return fmt::format(
        "It does not fit in {:.0f} MiB a host. Try more --ranks, or smaller --weights.",
        estimate["free_mb"].get<double>());
  }
  if (cuts.size() == 1) return "Add --ranks N to see whether N hosts would help.";
  if (best == cuts.begin())
    return "Use one host: over this link, more would gain little or nothing.";
  const std::string advice = fmt::format(
      "Use {} hosts, {}", (*best)["hosts"].get<int>(),
      (*best)["stages"] == 1 ? "cut by rows (the default)" : "with " + name_of_cut(*best));
  if (cuts.front()["fits"] == false) return advice + ". The model does not fit on one.";
  const auto gain = [&](const char* key) {
    return (*best)[key].get<double>() / cuts.front()[key].get<double>();
  };
  return fmt::format("{}: about {:.1f}x one host's speed on prompts, and {:.1f}x on generation.",
                     advice, gain("context_tokens_per_s"), gain("generate_tokens_per_s"));
}

}  // namespace

std::optional<size_t> recommend(const std::vector<CutEstimate>& cuts, int64_t prompt_tokens) {
  // More hosts have to be worth their trouble, and beyond the estimate's error.
  constexpr double least_gain = 1.15;
  std::optional<size_t> best;
  double least_cost = 0;
  for (size_t index = 0; index < cuts.size(); ++index) {
    const CutEstimate& cut = cuts[index];
    const double cost = answer_seconds(cut, prompt_tokens) * (cut.hosts > 1 ? least_gain : 1);
    if (!cut.fits || (best && cost >= least_cost)) continue;
    best = index;
    least_cost = cost;
  }
  return best;
}

Json estimate_cuts(const ModelSpec& spec, WeightFormat format, const CutSettings& cut,
                   KvDemand demand, const EstimateSettings& settings) {
  if (!cut.split.empty() || cut.follows_nodes) {
    throw InputError("--estimate is for like hosts; give their number as --ranks, with no --split");
  }
  const int64_t prompt_tokens =
      within_context(spec, "--input-length", settings.prompt_tokens, default_prompt_tokens);
  demand.least_tokens = std::max(demand.least_tokens, prompt_tokens);
  const CacheSize cache =
      cache_range(cache_shape_of(spec), demand, default_step_limits(true)).smallest();
  const std::vector<std::vector<Core>> allowed{HostCpus().allowed_cores()};
  if (settings.threads > std::ssize(allowed.front())) {
    throw InputError(
        "--threads {} cannot be timed on this host's {} cores. Run plan on one of the hosts",
        *settings.threads, allowed.front().size());
  }
  const Placement placement = place_rank(allowed, 0, cpu_quota(), settings.threads);
  const std::unique_ptr<Device> device =
      open_cpu_device({placement.threads, placement.cores, placement.wait_style, settings.isa});
  const int64_t free_bytes = device->memory_budget().available_bytes;
  const HostRates rates = time_host(*device, placement.threads, spec, format);

  std::vector<CutEstimate> cuts = cuts_to_compare(cut, std::ssize(spec.layers));
  for (CutEstimate& one : cuts) {
    const Cluster cluster{one.hosts,
                          one.stages,
                          rates,
                          {settings.latency_ms / 1e3, settings.gigabits_per_s * 1e9 / 8}};
    one.speed = estimate_speed(spec, format, cluster, prompt_tokens);
    one.host_bytes = most_host_bytes(spec, format, cluster, cache);
    one.fits = one.host_bytes <= free_bytes;
  }

  const std::optional<size_t> best = recommend(cuts, prompt_tokens);
  Json report{{"threads", placement.threads},
              {"processor", device->description()},
              {"gflop_per_s", 2 * rates.products_per_s / 1e9},
              {"read_gb_per_s", rates.read_bytes_per_s / 1e9},
              {"free_mb", in_mebibytes(free_bytes)},
              {"latency_ms", settings.latency_ms},
              {"gbit_per_s", settings.gigabits_per_s},
              {"input_length", prompt_tokens}};
  for (size_t index = 0; index < cuts.size(); ++index) {
    const CutEstimate& one = cuts[index];
    report["cuts"].push_back({{"hosts", one.hosts},
                              {"stages", one.stages},
                              {"context_tokens_per_s", one.speed.prompt_tokens_per_s},
                              {"generate_tokens_per_s", one.speed.generate_tokens_per_s},
                              {"host_mb", in_mebibytes(one.host_bytes)},
                              {"fits", one.fits},
                              {"recommended", index == best}});
  }
  return report;
}

std::string describe_estimate(const Json& estimate) {
  const auto rate = [](const Json& value) {
    const double tokens_per_s = value;
    return fmt::format("{:.{}f}", tokens_per_s,
                       (tokens_per_s < 100 ? 1 : 0) + (tokens_per_s < 1 ? 1 : 0));
  };
  Table table{{"hosts", "cut", "prompt tokens/s", "generated tokens/s", "MiB a host", "fits"}};
  for (const Json& cut : estimate["cuts"]) {
    table.push_back({cut["hosts"].dump(), name_of_cut(cut), rate(cut["context_tokens_per_s"]),
                     rate(cut["generate_tokens_per_s"]),
                     fmt::format("{:.0f}", cut["host_mb"].get<double>()),
                     cut["fits"] == true ? "yes" : "no"});
  }
  return fmt::format(
      "An estimate, not a measurement, for one sequence with a prompt of {} tokens\n"
      "Each host like this one: {}, {}, {:.0f} GFLOP/s, reads {:.1f} GB/s, {:.0f} MiB free\n"
      "Their link: {:g} ms, {:g} Gbit/s (`shardlm doctor` measures yours)\n\n{}\n{}\n",
      estimate["input_length"].get<int64_t>(), counted(estimate["threads"], "thread"),
      estimate["processor"].get<std::string>(), estimate["gflop_per_s"].get<double>(),
      estimate["read_gb_per_s"].get<double>(), estimate["free_mb"].get<double>(),
      estimate["latency_ms"].get<double>(), estimate["gbit_per_s"].get<double>(),
      format_table(table), describe_recommendation(estimate));
}

}  // namespace shardlm
