#include "cli/train_flags.h"

#include <algorithm>
#include <initializer_list>

#include "cli/model_flags.h"
#include "model/adapters/lora.h"

namespace shardlm {
namespace {

constexpr Bounds step_counts{0, 1e12};
constexpr Bounds decay_rates{0, 0.999999999};

std::vector<std::string> parse_names(std::string_view text) {
  std::vector<std::string> names;
  for (const std::string_view item : split_at_commas(text)) {
    const size_t first = item.find_first_not_of(' ');
    if (first == std::string_view::npos) {
      throw InputError("expected names with commas between them, not '{}'", text);
    }
    names.emplace_back(item.substr(first, item.find_last_not_of(' ') - first + 1));
  }
  return names;
}

Flags::Setter path_adder(std::vector<std::filesystem::path>& paths) {
  return [&paths](const std::string& text) { path_setter(paths.emplace_back())(text); };
}

void rename_columns(std::string_view text, ColumnChoices& columns) {
  for (const std::string& pair : parse_names(text)) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos || equals + 1 == pair.size()) {
      throw InputError("expected pairs such as prompt=question, not '{}'", pair);
    }
    columns.rename(pair.substr(equals + 1), pair.substr(0, equals));
  }
}

}  // namespace

void add_noting(Flags& flags, const Flags& group, FlagNames& given) {
  for (Flags::Flag flag : group.all()) {
    flag.set = [&given, name = flag.help.name, set = flag.set](const std::string& text) {
      set(text);
      given.insert(name);
    };
    flags.adopt(std::move(flag));
  }
}

void TrainFlags::add_strategy_flag(Flags& flags) {
  Flags group;
  group.add_choice({"--strategy", "NAME",
                    "What the ranks shard: ddp (nothing; the default), zero1 (the optimizer's "
                    "state), zero2 (gradients too), zero3 or fsdp (parameters too)"},
                   settings_.execution.strategy,
                   std::vector(all_strategies.begin(), all_strategies.end()));
  add_noting(flags, group, given_);
}

void TrainFlags::add_memory_flags(Flags& flags) {
  ExecutionSettings& execution = settings_.execution;
  Flags group;
  group.add_choice({"--precision", "f32|bf16",
                    "Precision of training's products (default: bf16 for a bf16 file, else f32)"},
                   precision_, std::vector{WeightFormat::f32, WeightFormat::bf16});
  group.add_number({"--batch-size", "N", "Rows of one update, over all ranks"},
                   settings_.batches.batch_size, {1, 1e7});
  group.add_number({"--micro-batch-size", "N",
                    "Most rows that a rank takes at a time (default: by their tokens)"},
                   execution.micro_batch_size, {1, 1e7});
  group.add_number(
      {"--max-length", "N", "Longer rows are cut (default: the model's context, at most 2048)"},
      settings_.rows.max_length, {2, 1e8});
  group.add_choice({"--optimizer", "adamw|sgd", "The optimizer (default: adamw)"},
                   settings_.optimizer.kind, std::vector{OptimizerKind::adamw, OptimizerKind::sgd});
  group.add_number({"--momentum", "X", "SGD's momentum"}, settings_.optimizer.momentum,
                   decay_rates);
  group.add_number({"--lora-rank", "R", "Train a LoRA adapter of this rank, not the whole model"},
                   lora_rank_, {1, 65536});
  group.add(
      {"--lora-targets", "A,B,...",
       "Modules to adapt, such as q_proj,v_proj (default: the layers' projections)"},
      [this](const std::string& text) {
        for (std::string& name : parse_names(text)) {
          if (std::ranges::count(lora_targets_, name) == 0)
            lora_targets_.push_back(std::move(name));
        }
      },
      Flags::Takes::many_values);
  group.add_switch("--recompute", "Save memory by running each block again for its gradients",
                   execution.recompute);
  group.add_switch("--keep-gathered",
                   "With zero3 or fsdp, keep a block's weights until its gradients are done",
                   execution.keep_gathered);
  group.add({"--overlap", "on|off",
             "Communicate while computing (default: where that takes no core from compute)"},
            [this](const std::string& text) {
              settings_.execution.overlap = parse_choice(text, {"on", "off"}) == 0;
            });
  add_noting(flags, group, given_);
}

void TrainFlags::add_speed_flags(Flags& flags) {
  Flags group;
  group.add(
      {"--data", "FILE", "Rows to train on: text, JSON Lines, JSON or CSV; may be given again"},
      path_adder(settings_.data), Flags::Takes::many_values);
  group.add(
      {"--columns", "OURS=THEIRS,...",
       "What the data's columns are, as in prompt=question,completion=answer"},
      [this](const std::string& text) { rename_columns(text, settings_.rows.columns); },
      Flags::Takes::many_values);
  group.add(
      {"--ignore-columns", "A,B,...", "Columns, or fields of messages, to leave out on purpose"},
      [this](const std::string& text) {
        for (const std::string& name : parse_names(text))
          settings_.rows.columns.ignored.insert(column_name(name));
      },
      Flags::Takes::many_values);
  group.add_switch("--raw-text",
                   "Outside conversations, read a control token's spelling as that token",
                   settings_.rows.is_raw_text);
  group.add({"--chat-template", "FILE", "A Jinja template to use in place of the model's"},
            path_setter(settings_.rows.chat_template));
  group.add_switch("--pack", "Join rows up to --max-length; a pack counts as one row",
                   settings_.batches.pack);
  group.add_switch("--from-scratch", "Start from random weights", settings_.from_scratch);
  add_noting(flags, group, given_);
}

void TrainFlags::add_learning_flags(Flags& flags) {
  OptimizerSettings& optimizer = settings_.optimizer;
  ScheduleSettings& schedule = settings_.schedule;
  Flags group;
  group.add_number({"--steps", "N", "Updates in the whole run, across resumes"}, settings_.steps,
                   {1, step_counts.most});
  group.add_number({"--epochs", "N", "Passes over the data"}, settings_.epochs, {1, 1e6});
  group.add_number({"--lr", "X", "The highest learning rate"}, schedule.learning_rate, {0, 1e6});
  group.add_choice(
      {"--schedule", "NAME", "After the warm-up: constant, linear (the default) or cosine"},
      schedule.kind,
      std::vector{ScheduleKind::constant, ScheduleKind::linear, ScheduleKind::cosine});
  group.add_number({"--warmup-steps", "N", "Updates over which the rate rises from 0"},
                   schedule.warmup_steps, step_counts);
  group.add_number({"--weight-decay", "X", "Decay of all parameters but biases and norms"},
                   optimizer.weight_decay, {0, 1e6});
  group.add_number({"--max-grad-norm", "X", "Clip gradients to this norm; 0 does not clip"},
                   optimizer.max_grad_norm, {0, 1e30});
  group.add_number({"--adam-beta1", "X", "Decay of Adam's mean"}, optimizer.beta1, decay_rates);
  group.add_number({"--adam-beta2", "X", "Decay of Adam's variance"}, optimizer.beta2, decay_rates);
  group.add_number({"--adam-epsilon", "X", "Added to Adam's denominator"}, optimizer.epsilon,
                   {1e-30, 1e6});
  group.add_number({"--lora-alpha", "X", "The adapter counts X / R times (default: 2 x R)"},
                   lora_alpha_, {1e-6, 1e6});
  group.add_number({"--seed", "N", "Seed of the shuffle and of random weights"},
                   settings_.batches.seed, {0, 9e18});
  group.add(
      {"--no-shuffle", "", "Take the rows in the file's order"},
      [this](const std::string& /*text*/) { settings_.batches.shuffle = false; },
      Flags::Takes::nothing);
  group.add({"--eval-data", "FILE",
             "Rows whose loss is reported, and not trained on; may be given again"},
            path_adder(settings_.eval_data), Flags::Takes::many_values);
  group.add_number({"--eval-every", "N", "Steps between evaluations; 0 is only at the end"},
                   settings_.eval_every, step_counts);
  group.add({"--save-every", "N",
             "Steps between checkpoints, besides those saved by the clock; 0 is only at the end"},
            [this](const std::string& text) {
              settings_.save_every = parse_number<int64_t>(text, step_counts);
              settings_.saves_by_clock = settings_.save_every > 0;
            });
  add_noting(flags, group, given_);
}

TrainSettings TrainFlags::settings_for(const ModelSpec& spec) const {
  TrainSettings settings = unchecked_settings_for(spec);
  check(settings, spec);
  return settings;
}

TrainSettings TrainFlags::unchecked_settings_for(const ModelSpec& spec) const {
  TrainSettings settings = settings_;
  settings.precision = ModelFlags{.weights = precision_}.format_for(spec);
  if (lora_rank_) {
    settings.lora = {.rank = *lora_rank_,
                     .alpha = lora_alpha_.value_or(2.0 * static_cast<double>(*lora_rank_)),
                     .targets = lora_targets_};
  }
  return settings;
}

void TrainFlags::check(const TrainSettings& settings, const ModelSpec& spec) const {
  const auto require = [this](std::initializer_list<std::string_view> names, bool holds,
                              std::string_view need) {
    for (const std::string_view name : names) {
      if (is_given(name) && !holds) throw InputError("{} needs {}", name, need);
    }
  };
  if (is_given("--steps") && is_given("--epochs")) {
    throw InputError("give only one of --steps and --epochs");
  }
  if (settings.lora && settings.from_scratch) {
    throw InputError("--lora-rank adapts trained weights, so it cannot go with --from-scratch");
  }
  const bool is_sgd = settings.optimizer.kind == OptimizerKind::sgd;
  require({"--momentum"}, is_sgd, "--optimizer sgd");
  require({"--adam-beta1", "--adam-beta2", "--adam-epsilon"}, !is_sgd, "--optimizer adamw");
  require({"--lora-alpha", "--lora-targets"}, settings.lora.has_value(), "--lora-rank");
  require({"--eval-every"}, !settings.eval_data.empty(), "--eval-data");
  require({"--keep-gathered"}, settings.execution.strategy >= StrategyKind::zero3,
          "a strategy that shards parameters: zero3 or fsdp");
  if (settings.lora) find_lora_modules(spec, *settings.lora);
}

}  // namespace shardlm
