#include "runtime/training.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <initializer_list>
#include <limits>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "comm/exchange.h"
#include "formats/files/characters.h"
#include "formats/model_config.h"
#include "model/adapters/adapter_config.h"
#include "model/families/family.h"
#include "model/parameters/checkpoint.h"
#include "runtime/auto_split.h"
#include "runtime/host_cpus.h"
#include "runtime/output_folder.h"
#include "text/chat/row_encoder.h"
#include "text/tokenizer/end_tokens.h"
#include "train/trainable.h"
#include "train/training_memory.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

void check_consistent(const TrainSettings& settings, const ModelSpec& spec,
                      const FlagNames& given) {
  const auto require = [&](std::initializer_list<std::string_view> names, bool holds,
                           std::string_view need) {
    for (const std::string_view name : names) {
      if (given.contains(name) && !holds) throw InputError("{} needs {}", name, need);
    }
  };
  if (given.contains("--steps") && given.contains("--epochs")) {
    throw InputError("give only one of --steps and --epochs");
  }
  if (settings.lora && settings.from_scratch) {
    throw InputError("{} adapts trained weights, so it cannot go with --from-scratch",
                     settings.lora->start ? "--adapter" : "--lora-rank");
  }
  const bool is_sgd = settings.optimizer.kind == OptimizerKind::sgd;
  require({"--momentum"}, is_sgd, "--optimizer sgd");
  require({"--adam-beta1", "--adam-beta2", "--adam-epsilon"}, !is_sgd, "--optimizer adamw");
  require({"--lora-alpha", "--lora-targets", "--lora-save-modules"}, settings.lora.has_value(),
          "--lora-rank");
  require({"--weights"}, settings.lora.has_value(),
          "--lora-rank. A whole model is trained in its --precision");
  require({"--router-aux-loss-coef"}, spec.has_experts(), "a model with experts");
  if (settings.eval_fraction && !settings.eval_data.empty()) {
    throw InputError("give only one of --eval-data and --eval-fraction");
  }
  require({"--eval-every", "--keep-best", "--patience"},
          !settings.eval_data.empty() || settings.eval_fraction, "--eval-data or --eval-fraction");
  require({"--keep-best", "--patience"}, settings.eval_every != 0,
          "evaluations before the end, so --eval-every cannot be 0");
  require({"--keep-gathered"}, settings.execution.strategy >= StrategyKind::zero3,
          "a strategy that shards parameters: zero3 or fsdp");
  if (const auto& lora = settings.lora) {
    ModelSpec fitted = spec;
    fit_to_adapter(fitted, *lora);
    plan_adapter(fitted, *lora);
  }
}

void choose_formats(const TrainingRequest& request, const fs::path& folder, ModelSpec spec,
                    TrainSettings& settings) {
  const WeightFormat base = choose_format(request.weights, folder, spec);
  if (is_quantized(base) && settings.lora) settings.base_format = base;
  if (settings.lora && !request.weights && keep_mxfp4_experts(spec)) {
    settings.base_format = WeightFormat::mxfp4;
  }
  const WeightFormat usual = settings.base_format ? WeightFormat::bf16 : default_format(spec);
  settings.precision =
      request.precision.value_or(request.weights && !is_quantized(base) ? base : usual);
}

// If a reply in this template is learned without any of the model's EOS tokens, says what follows.
std::optional<std::string> notice_on_end_of_turn(const fs::path& model_folder,
                                                 const std::optional<fs::path>& adapter,
                                                 const fs::path& template_file) {
  try {
    TextFiles files = find_text_files(model_folder, adapter);
    const Tokenizer tokenizer = files.open_tokenizer();
    const std::vector<int32_t> model_eos_ids = read_reply_defaults(files, tokenizer).eos_ids;
    const DataRow sample = read_data_row({{"instruction", "Hello"}, {"output", "Hi"}});
    const std::vector<TrainingToken> tokens =
        RowEncoder(model_folder, template_file, /*is_raw=*/false, adapter)
            .encode(std::get<ChatRow>(sample), std::numeric_limits<int32_t>::max())
            .back()
            .tokens;
    std::vector<int32_t> learned;
    for (const TrainingToken& token : tokens) {
      if (token.is_learned) learned.push_back(token.id);
    }
    const auto learns_any_of = [&](const std::vector<int32_t>& ids) {
      return std::ranges::find_first_of(learned, ids) != learned.end();
    };
    if (model_eos_ids.empty() || learns_any_of(model_eos_ids)) return std::nullopt;
    files.chat_template = template_file;
    const ReplyDefaults tuned = read_reply_defaults(files, tokenizer);
    const bool learns_end =
        learns_any_of(tuned.eos_ids) ||
        (tuned.end_of_turn && trim_end(tokenizer.decode(learned)).ends_with(*tuned.end_of_turn));
    return fmt::format(
        "--chat-template does not end a reply with the model's EOS token, so the trained model "
        "will not stop{}. End the assistant's turn with {{{{ eos_token }}}} in the template",
        learns_end ? " in programs that, unlike shardlm, do not stop at the template's end of turn"
                   : "");
  } catch (const InputError&) {
    // It may refuse only the sample. If it refuses the user's rows, that is reported with them.
    return std::nullopt;
  }
}

// With --split auto, moves work off the ranks whose share would not fit their memory.
std::vector<double> training_shares(const Rank& rank, const TrainingJob& job) {
  const int ranks = rank.communicator.size();
  if (!rank.may_move_work || ranks == 1) return rank.shares;
  const bool on_host = rank.device.is_host();
  TrainSettings settings =
      settle_for_device(job.settings, read_model_spec(job.model_folder), on_host);
  // As the strategy decides it.
  const bool is_local = on_host && is_on_one_host(rank.communicator);
  settings.execution.overlap = settings.execution.overlap.value_or(!is_local);
  const ModelSpec spec = read_training_spec(job.model_folder, settings);
  const FlatLayout layout(spec, settings);

  // The rows have not been read yet, so this makes room for the longest that it can.
  std::vector<BytesFor> needs;
  for (int64_t length = choose_max_length(spec, settings.rows); length > 1; length /= 2) {
    needs.emplace_back([&, length](const std::vector<double>& shares) {
      const double largest_part =
          std::ranges::max(shares) / std::reduce(shares.begin(), shares.end());
      const TapePlan tape = plan_tape(spec, layout, settings, largest_part, length, on_host);
      return plan_training_memory({layout, settings, tape, shares, on_host},
                                  rank.communicator.rank())
          .total_bytes();
    });
  }
  return shares_within_memory(rank, needs);
}

}  // namespace

void TrainingRequest::check_output() const {
  if (!output) throw InputError("--output is missing: name a folder for the result");
  if (resume && overwrite) throw InputError("give only one of --resume and --overwrite");
}

TrainSettings TrainingRequest::settings_for(const fs::path& folder, const Change& change) const {
  const ModelSpec spec = read_model_spec(folder);
  TrainSettings chosen = settings;
  chosen.balancing_coefficient = router_aux_loss_coef.value_or(spec.balancing_coefficient);
  if (adapter) {
    if (lora_rank || lora_alpha || !lora_targets.empty() || !lora_saved_modules.empty()) {
      throw InputError(
          "--adapter has its own ranks, scales and modules, so it cannot go with --lora-rank, "
          "--lora-alpha, --lora-targets or --lora-save-modules");
    }
    chosen.lora = AdapterConfig(*adapter).settings();
    chosen.lora->start = chosen.rows.adapter_folder = *adapter;
  } else if (lora_rank) {
    chosen.lora = {.rank = *lora_rank,
                   .alpha = lora_alpha.value_or(2.0 * static_cast<double>(*lora_rank)),
                   .targets = lora_targets,
                   .saved_modules = lora_saved_modules};
  }
  choose_formats(*this, folder, spec, chosen);
  if (change) change(chosen);
  check_consistent(chosen, spec, given);
  if (weights && !is_quantized(*weights) && *weights != chosen.precision) {
    throw InputError("--weights is {}, but the run's precision is {}; give only one of them",
                     name_of(*weights), name_of(chosen.precision));
  }
  return chosen;
}

TrainingJob TrainingRequest::find_job(const Console& console, const Change& change,
                                      ModelFiles files) const {
  const auto [name, folder] = find_base_folder(model, adapter, console, files);
  return {folder, name, settings_for(folder, change), output, resume, overwrite};
}

void note_training_caveats(const TrainingJob& job, const Console& console) {
  if (is_multimodal(job.model_folder)) {
    console.note("only the text model is trained and saved; the vision tower is skipped");
  }
  const JsonObject config = read_text_config(job.model_folder);
  std::vector<std::string_view> keys{"attention_dropout", "hidden_dropout", "attn_pdrop",
                                     "embd_pdrop",        "resid_pdrop",    "router_jitter_noise"};
  std::erase_if(keys, [&](std::string_view key) { return !config.is_set(key); });
  if (!keys.empty()) {
    console.note("training is without dropout, though config.json sets {}", fmt::join(keys, ", "));
  }
  const std::optional<fs::path>& adapter = job.settings.rows.adapter_folder;
  if (adapter && AdapterConfig(*adapter).has_dropout()) {
    console.note("training is without dropout, though {} sets lora_dropout", adapter_config_name);
  }
  if (const auto& file = job.settings.rows.chat_template) {
    if (const auto text = notice_on_end_of_turn(job.model_folder, adapter, *file))
      console.note("{}", *text);
  }
}

CpuSettings threads_on_own_cores(std::optional<int> threads, int parts) {
  const std::vector allowed(parts, HostCpus().allowed_cores());
  return {.threads = place_rank(allowed, 0, cpu_quota(), threads).threads};
}

TrainingOutcome run_training(const Rank& rank, const TrainingJob& job, const TrainingHooks& hooks) {
  if (job.output) check_shared_output(rank.communicator, *job.output);
  TrainingJob placed = job;
  // A GPU's rank has been given no cores.
  const auto neighbours = static_cast<int>(ranks_on_own_host(rank.communicator).size());
  placed.checking_threads = rank.device.is_host()
                                ? CpuSettings{rank.placement.threads, rank.placement.cores}
                                : threads_on_own_cores(std::nullopt, neighbours);
  TrainingHooks shown = hooks;
  shown.show_loading = [&] { return rank.show_progress(); };
  return train(placed, rank.communicator, rank.device, training_shares(rank, job), shown);
}

}  // namespace shardlm
