#include "measure/doctor/advice.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "runtime/auto_split.h"

namespace shardlm {
namespace {

using Finding = std::optional<std::string>;

struct Host {
  const RankSurvey* first = nullptr;
  int ranks = 0;
  int threads = 0;
  // What any of its ranks may use.
  int cores = 0;
  bool has_rank_across_nodes = false;
  // Of its links to other hosts.
  std::optional<NetworkInterface> carrier;
};

std::vector<Host> hosts_of(const Survey& survey) {
  std::vector<Host> hosts;
  for (const int first : survey.hosts()) {
    Host& host = hosts.emplace_back(&survey.ranks[first]);
    std::set<int> cores;
    for (const RankSurvey& rank : survey.ranks) {
      if (rank.host != first) continue;
      ++host.ranks;
      host.threads += rank.threads;
      if (rank.threads > 1 && nodes_of(rank.cores).size() > 1) host.has_rank_across_nodes = true;
      std::ranges::transform(rank.cores, std::inserter(cores, cores.end()), &Core::id);
    }
    host.cores = static_cast<int>(cores.size());
    for (const LinkSurvey& link : survey.links) {
      for (const int end : {0, 1}) {
        if (link.ranks[end] == first && link.carriers[end]) host.carrier = link.carriers[end];
      }
    }
  }
  return hosts;
}

// What `describe` says of the first host that it has something on, and which others are like that.
template <class Describe>
Finding on_hosts(const Survey& survey, const Describe& describe) {
  constexpr size_t most_names = 4;
  Finding first;
  std::vector<std::string> others;
  for (const Host& host : hosts_of(survey)) {
    const Finding finding = describe(host, host.first->host_name);
    if (finding && first) others.push_back(host.first->host_name);
    if (!first) first = finding;
  }
  if (!first || others.empty()) return first;
  if (others.size() > most_names) {
    others[most_names - 1] = fmt::format("and {} more", others.size() - most_names + 1);
    others.resize(most_names);
  }
  return fmt::format("{} The same goes for {}.", *first, fmt::join(others, ", "));
}

Finding oversubscribed_cores(const Survey& survey) {
  return on_hosts(survey, [](const Host& host, const std::string& name) -> Finding {
    const double cores = std::min<double>(host.cores, host.first->cpu_quota.value_or(host.cores));
    if (host.threads <= std::max(cores, 1.0)) return std::nullopt;
    return fmt::format(
        "{} runs {} threads on {:.3g} {}, so each waits for the others. Use fewer ranks there, or "
        "fewer --threads.",
        name, host.threads, cores, cores == 1 ? "core" : "cores");
  });
}

Finding idle_cores(const Survey& survey) {
  if (!survey.is_on_cpus) return std::nullopt;
  return on_hosts(survey, [](const Host& host, const std::string& name) -> Finding {
    const int all = host.first->host_cores;
    if (host.cores >= all || host.first->cpu_quota.value_or(all) <= host.cores) return std::nullopt;
    return fmt::format(
        "The ranks on {} are bound to {} of its {} cores. If the others are yours too, start "
        "mpiexec with --bind-to none, or srun with more --cpus-per-task.",
        name, host.cores, all);
  });
}

Finding numa_nodes(const Survey& survey) {
  if (!survey.is_on_cpus) return std::nullopt;
  return on_hosts(survey, [&](const Host& host, const std::string& name) -> Finding {
    if (!host.has_rank_across_nodes) return std::nullopt;
    return fmt::format(
        "A rank on {} spans several NUMA nodes, and reads much of its weights from far memory. {}.",
        name, survey.hosts().size() == 1 ? "Use --ranks auto" : "Start a rank for each node there");
  });
}

Finding small_shared_memory(const Survey& survey) {
  // MPI's queues, and our windows.
  constexpr int64_t rank_bytes = 16 * mebibyte;
  return on_hosts(survey, [](const Host& host, const std::string& name) -> Finding {
    const std::optional<int64_t> bytes = host.first->shared_memory_bytes;
    if (host.ranks == 1 || !bytes || *bytes >= host.ranks * rank_bytes) return std::nullopt;
    return fmt::format(
        "/dev/shm on {} has {} MiB free, and ranks that meet there crash once it is full. Give it "
        "{} MiB or more, as with Docker's --shm-size.",
        name, *bytes / mebibyte, 2 * host.ranks * rank_bytes / mebibyte);
  });
}

Finding unlike_isas(const Survey& survey) {
  const auto [least, most] = std::ranges::minmax_element(survey.ranks, {}, &RankSurvey::best_isa);
  if (!survey.is_on_cpus || arithmetic_of(least->best_isa) == arithmetic_of(most->best_isa)) {
    return std::nullopt;
  }
  return on_hosts(survey, [&](const Host& host, const std::string& name) -> Finding {
    if (host.first->best_isa != least->best_isa) return std::nullopt;
    return fmt::format(
        "{} has only {}, which holds back {} with {}: ranks run the same kernels, for the same "
        "bits. Compare the speeds without it.",
        name, name_of(least->best_isa), most->host_name, name_of(most->best_isa));
  });
}

Finding unlike_speeds(const Survey& survey) {
  const std::vector<double> shares = survey.shares();
  const auto slowest = std::ranges::min_element(shares);
  if (*slowest == 1) return std::nullopt;
  return fmt::format(
      "Rank {} has {:.0f}% of the fastest's speed, and with equal shares all wait for it. Use "
      "--split auto, or {}.",
      slowest - shares.begin(), 100 * *slowest, split_flag(shares));
}

Finding ranks_in_turns(const Survey& survey) {
  if (std::ranges::is_sorted(survey.ranks, {}, &RankSurvey::host)) return std::nullopt;
  return "The ranks are dealt to the hosts in turns, so those of one host cannot pool what they "
         "send. Give each host consecutive ranks: HOST:N in mpiexec's -hosts, or srun's "
         "--distribution=block.";
}

Finding repeated_host(const Survey& survey) {
  std::map<std::string, int> first_named;
  for (const int rank : survey.hosts()) {
    const auto [first, is_new] = first_named.try_emplace(survey.ranks[rank].host_name, rank);
    if (is_new) continue;
    return fmt::format(
        "MPI takes ranks {0} and {1} to be on different hosts, both named {2}. If that is one "
        "host, "
        "they each count its cores and memory as their own: list it once, as {2}:2.",
        first->second, rank, first->first);
  }
  return std::nullopt;
}

Finding slow_links(const Survey& survey) {
  // One layer of Llama-3.1-8B in bf16, and what its four gathers carry for a token.
  constexpr double weights = 218e6;
  constexpr double gathered_bytes = (4096 * (2 + 4 + 4)) + (14336 * 2);
  constexpr double tolerable_share = 0.2;
  const std::optional<LinkSpeed> link = survey.slowest_link();
  // GPUs exchange their tensors through NCCL, which is not timed.
  if (!link || !survey.is_on_cpus) return std::nullopt;

  double products_per_s = 0;
  double read_bytes_per_s = 0;
  for (const RankSurvey& rank : survey.ranks) {
    products_per_s += rank.products_per_s;
    read_bytes_per_s += rank.read_bytes_per_s;
  }
  const size_t hosts = survey.hosts().size();
  const double sending_s =
      gathered_bytes * (1 - (1 / static_cast<double>(hosts))) / link->bytes_per_s;
  const double waiting_s = sending_s + (4 * link->latency_s * std::bit_width(hosts - 1));
  const double of_prompts = sending_s / (sending_s + (weights / products_per_s));
  const double of_replies = waiting_s / (waiting_s + (2 * weights / read_bytes_per_s));
  if (std::max(of_prompts, of_replies) < tolerable_share) return std::nullopt;
  return fmt::format(
      "The links are slow for these hosts: with an 8B model in bf16, gathers would take about "
      "{:.0f}% of a prompt's time and {:.0f}% of a reply's. --stages {} sends far less.",
      100 * of_prompts, 100 * of_replies, hosts);
}

Finding faster_interface(const Survey& survey) {
  const auto faster_one = [](const Host& host) {
    std::optional<NetworkInterface> fastest;
    if (!host.carrier) return fastest;
    for (const NetworkInterface& other : host.first->interfaces) {
      const int64_t so_far = fastest.value_or(*host.carrier).megabits_per_s;
      if (other.is_physical && other.megabits_per_s > so_far) fastest = other;
    }
    return fastest;
  };
  // It is of no use unless every host can keep up.
  const std::vector<Host> hosts = hosts_of(survey);
  if (!std::ranges::all_of(hosts, [&](const Host& host) { return faster_one(host).has_value(); })) {
    return std::nullopt;
  }
  const NetworkInterface faster = *faster_one(hosts.front());
  return fmt::format(
      "The traffic takes {0}, but {1} has {2:g} Gbit/s. If it joins the same hosts, use "
      "--interface {1}, or under mpiexec or srun set UCX_NET_DEVICES.",
      hosts.front().carrier->name, faster.name, static_cast<double>(faster.megabits_per_s) / 1000);
}

Finding slow_port(const Survey& survey) {
  return on_hosts(survey, [](const Host& host, const std::string& name) -> Finding {
    const std::optional<NetworkInterface>& port = host.carrier;
    if (!port || port->megabits_per_s == 0 || port->megabits_per_s >= 1000) return std::nullopt;
    return fmt::format("{} on {} runs at {} Mbit/s. Check its cable, and its port on the switch.",
                       port->name, name, port->megabits_per_s);
  });
}

Finding unlike_mtus(const Survey& survey) {
  for (const auto& [ranks, speed, ends] : survey.links) {
    if (!ends[0] || !ends[1] || ends[0]->mtu == ends[1]->mtu) continue;
    return fmt::format(
        "{} has an MTU of {} and {} of {}, so large packets go unused or get lost. Set one MTU on "
        "all hosts and the switch.",
        survey.ranks[ranks[0]].host_name, ends[0]->mtu, survey.ranks[ranks[1]].host_name,
        ends[1]->mtu);
  }
  return std::nullopt;
}

}  // namespace

std::vector<Advice> advise(const Survey& survey) {
  std::vector<Advice> advice;
  const auto add = [&](const char* topic, const Finding& finding) {
    if (finding) advice.push_back({topic, *finding});
  };
  add("oversubscribed_cores", oversubscribed_cores(survey));
  add("idle_cores", idle_cores(survey));
  add("numa_nodes", numa_nodes(survey));
  add("small_shared_memory", small_shared_memory(survey));
  add("unlike_isas", unlike_isas(survey));
  add("unlike_speeds", unlike_speeds(survey));
  add("ranks_in_turns", ranks_in_turns(survey));
  add("repeated_host", repeated_host(survey));
  add("faster_interface", faster_interface(survey));
  add("slow_port", slow_port(survey));
  add("unlike_mtus", unlike_mtus(survey));
  add("slow_links", slow_links(survey));
  return advice;
}

}  // namespace shardlm
