#include "cli/shared_flags.h"

#include "runtime/generation.h"
#include "runtime/host_cpus.h"
#include "runtime/model.h"

namespace shardlm {
namespace {

constexpr std::string_view model_help = "A folder, GGUF file or hub id";

}  // namespace

void add_model_flag(Flags& flags, std::string& model) {
  model = default_model;
  flags.add_text({"--model", "M", std::string(model_help)}, model);
}

void add_model_flag(Flags& flags, std::optional<std::string>& model) {
  flags.add_text({"--model", "M", fmt::format("{} (default: {})", model_help, default_model)},
                 model);
}

void add_model_flags(Flags& flags, ModelSettings& model, const FlagNames& left_out) {
  std::string formats;
  for (const WeightFormat format : model_formats) {
    formats += fmt::format("{}{}", formats.empty() ? "" : "|", name_of(format));
  }
  Flags group;
  add_model_flag(group, model.name);
  group.add_choice(
      {"--weights", formats,
       "Format of the weights in memory (default: as stored, but f32 for f16 safetensors)"},
      model.weights, std::vector(model_formats.begin(), model_formats.end()));
  group.add_choice({"--kv", "f32|bf16|q8", "Type of the KV cache (default: to suit the weights)"},
                   model.kv, std::vector{KvType::f32, KvType::bf16, KvType::q8});
  group.add_text({"--adapter", "DIR", "A LoRA adapter; without --model, on its own base"},
                 model.adapter);
  group.add_text({"--weight-cache", "DIR", "Keep each rank's packed weights here, to start faster"},
                 model.weight_cache);
  flags.adopt(group, left_out);
}

void add_draft_flag(Flags& flags, ModelSettings& model) {
  model.draft = "auto";
  flags.add_text({"--draft", "auto|off|lookup|MODEL", "What guesses tokens ahead, for speed"},
                 model.draft);
}

void add_reply_flags(Flags& flags, ReplySettings& reply) {
  flags.add_number({"--max-tokens", "N", "Longest reply (default: until EOS or a full context)"},
                   reply.max_tokens, {1, 2e9});
  flags.add_number({"--temperature", "T", "0 is greedy; higher is more varied"}, reply.temperature,
                   {0, 100});
  flags.add_number({"--top-k", "K", "Sample among the K likeliest tokens; 0 keeps all"},
                   reply.top_k, {0, 2e9});
  flags.add_number({"--top-p", "P", "Keep the likeliest tokens that add up to P"}, reply.top_p,
                   {0, 1});
  flags.add_number({"--min-p", "P", "Keep tokens at least P times as likely as the best"},
                   reply.min_p, {0, 1});
  flags.add_number({"--repetition-penalty", "X", "Above 1, discourages tokens seen before"},
                   reply.repetition_penalty, {0.01, 100});
  flags.add_number({"--presence-penalty", "X", "Lowers the logit of a token in the reply so far"},
                   reply.presence_penalty, {-100, 100});
  flags.add_number({"--frequency-penalty", "X", "The same, for each time that it occurs"},
                   reply.frequency_penalty, {-100, 100});
  flags.add_number({"--seed", "N", "Makes sampling repeatable (default: random)"}, reply.seed,
                   {0, 9e18});
  flags.add_texts({"--stop", "TEXT", "Ends the reply before this text; may be given again"},
                  reply.stop_strings);
  flags.add_switch("--ignore-eos", "Go on after an end-of-sequence token", reply.ignore_eos);
}

void add_json_flag(Flags& flags, bool& json) {
  flags.add_switch("--json", "Print machine-readable results", json);
}

void add_isa_flag(Flags& flags, std::optional<Isa>& isa) {
  flags.add_choice({"--isa", "NAME",
                    "Instruction set, such as portable or avx2 (default: the best that gives all "
                    "ranks the same bits)"},
                   isa, all_isas());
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

void JobFlags::add_to(Flags& flags) {
  cut.add_to(flags);
  hosts.add_to(flags);
  flags.add_number({"--threads", "T",
                    "Threads of each rank (default: the allowed physical cores, divided among a "
                    "host's ranks)"},
                   threads, {1, max_threads});
  flags.add_choice({"--device", "cpu|cuda", "Where to compute (default: cpu)"}, device,
                   std::vector{DeviceKind::cpu, DeviceKind::cuda});
  add_isa_flag(flags, isa);
  flags.add_number({"--rank-timeout", "SECONDS", "How long a rank waits for another"},
                   rank_timeout_s, {0.1, 1e7});
}

void JobFlags::add_min_ranks_to(Flags& flags) {
  flags.add_number({"--min-ranks", "N", "Go on without lost ranks while this many remain"},
                   min_ranks, {1, max_ranks});
}

void JobFlags::add_profile_to(Flags& flags) {
  flags.add(
      {"--profile", "[FILE]", "Show time by operation and rank, and save a trace for Perfetto"},
      [this](const std::string& path) { profile = path; }, Flags::Takes::optional_value);
}

}  // namespace shardlm
