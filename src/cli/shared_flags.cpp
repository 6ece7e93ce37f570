#include "cli/shared_flags.h"

#include "base/error.h"
#include "cli/host_cpus.h"

namespace shardlm {
namespace {

constexpr int max_threads = 1024;

}  // namespace

void add_model_flag(Flags& flags, std::string& model) {
  model = default_model;
  flags.add_text({"--model", "M", std::string(model_help)}, model);
}

void add_weights_flag(Flags& flags, std::optional<WeightFormat>& format) {
  flags.add_choice(
      {"--weights", "f32|bf16|q8|q4",
       "Format of the weights in memory (default: bf16 for a bf16 file, else f32)"},
      format,
      std::vector{WeightFormat::f32, WeightFormat::bf16, WeightFormat::q8, WeightFormat::q4});
}

void add_json_flag(Flags& flags, bool& json) {
  flags.add_switch("--json", "Print machine-readable results", json);
}

void add_threads_flag(Flags& flags, std::optional<int>& threads) {
  flags.add_number({"--threads", "T",
                    "Threads of each rank (default: the allowed physical cores, divided among a "
                    "host's ranks)"},
                   threads, {1, max_threads});
}

void add_isa_flag(Flags& flags, std::optional<Isa>& isa) {
  flags.add_choice({"--isa", "NAME",
                    "Instruction set: portable, avx2, avx512 or avx512bf16 (default: the best "
                    "that all ranks have)"},
                   isa, std::vector{Isa::portable, Isa::avx2, Isa::avx512, Isa::avx512bf16});
}

void CutFlags::add_to(Flags& flags) {
  flags.add(
      {"--ranks", "N|auto", "Ranks to share the work, or one for each NUMA node (default: 1)"},
      [this](const std::string& text) {
        follows_nodes = text == "auto";
        ranks = follows_nodes ? count_node_ranks(HostCpus().allowed_cores(), cpu_quota())
                              : parse_number<int>(text, {1, max_ranks});
      });
  flags.add({"--split", "A,B,...|auto",
             "Each rank's share of the work, or by its speed and memory (default: equal shares)"},
            [this](const std::string& text) {
              split.clear();
              follows_speeds = text == "auto";
              if (follows_speeds) return;
              for (const std::string_view share : split_at_commas(text)) {
                split.push_back(parse_real(share, {1e-6, 1e6}));
              }
            });
}

void CutFlags::add_stages_to(Flags& flags) {
  flags.add_number({"--stages", "S", "Groups of ranks, each with a range of the layers"}, stages,
                   {1, max_ranks});
}

std::optional<int> CutFlags::rank_count() const {
  if (split.empty()) return ranks;
  if (split.size() > max_ranks) {
    throw InputError("--split has {} shares, but there can be at most {} ranks", split.size(),
                     max_ranks);
  }
  return static_cast<int>(shares(ranks.value_or(static_cast<int>(split.size()))).size());
}

std::vector<double> CutFlags::shares(int rank_count) const {
  if (stages > rank_count && !allows_fewer_stages) {
    throw InputError(
        "--stages {} needs a rank for each stage, but there {} {}. Give more --ranks, or fewer "
        "--stages",
        stages, rank_count == 1 ? "is" : "are", rank_count);
  }
  if (split.empty()) return std::vector<double>(rank_count, 1.0);
  if (std::ssize(split) != rank_count) {
    throw InputError("--split needs one share for each rank: expected {}, not {}", rank_count,
                     split.size());
  }
  return split;
}

void JobFlags::add_to(Flags& flags) {
  cut.add_to(flags);
  hosts.add_to(flags);
  add_threads_flag(flags, threads);
  flags.add_choice({"--device", "cpu|cuda", "Where to compute (default: cpu)"}, device,
                   std::vector{DeviceKind::cpu, DeviceKind::cuda});
  add_isa_flag(flags, isa);
  flags.add_number({"--rank-timeout", "SECONDS", "How long a rank waits for another"},
                   rank_timeout_s, {0.1, 1e7});
}

void JobFlags::add_profile_to(Flags& flags) {
  flags.add(
      {"--profile", "[FILE]", "Show time by operation and rank, and save a trace for Perfetto"},
      [this](const std::string& path) { profile = path; }, Flags::Takes::optional_value);
}

std::chrono::milliseconds JobFlags::rank_timeout() const {
  return std::chrono::round<std::chrono::milliseconds>(
      std::chrono::duration<double>(rank_timeout_s));
}

}  // namespace shardlm
