#include "cli/train_flags.h"

#include <algorithm>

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

void TrainFlags::add_strategy_flag(Flags& flags) {
  Flags group;
  group.add_choice({"--strategy", "NAME",
                    "What the ranks shard: ddp (nothing; the default), zero1 (the optimizer's "
                    "state), zero2 (gradients too), zero3 or fsdp (parameters too)"},
                   settings.execution.strategy,
                   std::vector(all_strategies.begin(), all_strategies.end()));
  flags.adopt_noting(group, given);
}

void TrainFlags::add_memory_flags(Flags& flags) {
  ExecutionSettings& execution = settings.execution;
  Flags group;
  group.add_choice({"--precision", "f32|bf16",
                    "Precision of training's products (default: bf16 for a bf16 file, else f32)"},
                   precision, std::vector{WeightFormat::f32, WeightFormat::bf16});
  group.add_number({"--batch-size", "N", "Rows of one update, over all ranks"},
                   settings.batches.batch_size, {1, 1e7});
  group.add_number({"--micro-batch-size", "N",
                    "Most rows that a rank takes at a time (default: by their tokens)"},
                   execution.micro_batch_size, {1, 1e7});
  group.add_number(
      {"--max-length", "N", "Longer rows are cut (default: the model's context, at most 2048)"},
      settings.rows.max_length, {2, 1e8});
  group.add_choice({"--optimizer", "adamw|sgd", "The optimizer (default: adamw)"},
                   settings.optimizer.kind, std::vector{OptimizerKind::adamw, OptimizerKind::sgd});
  group.add_number({"--momentum", "X", "SGD's momentum"}, settings.optimizer.momentum, decay_rates);
  group.add_number({"--lora-rank", "R", "Train a LoRA adapter of this rank, not the whole model"},
                   lora_rank, {1, 65536});
  const auto name_adder = [](std::vector<std::string>& names) {
    return [&names](const std::string& text) {
      for (std::string& name : parse_names(text)) {
        if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
      }
    };
  };
  group.add({"--lora-targets", "A,B,...",
             "Modules to adapt, such as q_proj,lm_head (default: the layers' projections)"},
            name_adder(lora_targets), Flags::Takes::many_values);
  group.add({"--lora-save-modules", "A,B,...", "Modules to train whole, beside the adapter"},
            name_adder(lora_saved_modules), Flags::Takes::many_values);
  group.add_text(
      {"--adapter", "DIR", "Go on training this adapter; without --model, on its own base"},
      adapter);
  group.add_switch("--recompute", "Save memory by running each block again for its gradients",
                   execution.recompute);
  group.add_switch("--keep-gathered",
                   "With zero3 or fsdp, keep a block's weights until its gradients are done",
                   execution.keep_gathered);
  group.add({"--overlap", "on|off",
             "Communicate while computing (default: where that takes no core from compute)"},
            [this](const std::string& text) {
              settings.execution.overlap = parse_choice(text, {"on", "off"}) == 0;
            });
  group.add({"--same-bits", "on|off",
             "Get the same result to the last bit on any ranks (default: on for LoRA on CPUs)"},
            [this](const std::string& text) {
              settings.execution.same_bits = parse_choice(text, {"on", "off"}) == 0;
            });
  flags.adopt_noting(group, given);
}

void TrainFlags::add_speed_flags(Flags& flags) {
  Flags group;
  group.add({"--data", "PATH",
             "Rows to train on: text, JSON, CSV, Parquet, or a folder of such; may be given again"},
            path_adder(settings.data), Flags::Takes::many_values);
  group.add(
      {"--columns", "OURS=THEIRS,...",
       "What the data's columns are, as in prompt=question,completion=answer"},
      [this](const std::string& text) { rename_columns(text, settings.rows.columns); },
      Flags::Takes::many_values);
  group.add(
      {"--ignore-columns", "A,B,...", "Columns, or fields of messages, to leave out on purpose"},
      [this](const std::string& text) {
        for (const std::string& name : parse_names(text))
          settings.rows.columns.ignored.insert(column_name(name));
      },
      Flags::Takes::many_values);
  group.add_switch("--raw-text",
                   "Outside conversations, read a control token's spelling as that token",
                   settings.rows.is_raw_text);
  group.add({"--chat-template", "FILE", "A Jinja template to use in place of the model's"},
            path_setter(settings.rows.chat_template));
  group.add_switch("--pack", "Join rows up to --max-length; a pack counts as one row",
                   settings.batches.pack);
  group.add_switch("--from-scratch", "Start from random weights", settings.from_scratch);
  group.add_choice(
      {"--weights", "f32|bf16|q8|q6|q4", "Format of an adapter's frozen base (default: as stored)"},
      weights, std::vector(model_formats.begin(), model_formats.end()));
  group.add_number({"--router-aux-loss-coef", "X",
                    "Weight of the loss that balances experts (default: as config.json says)"},
                   router_aux_loss_coef, {0, 1e6});
  flags.adopt_noting(group, given);
}

void TrainFlags::add_learning_flags(Flags& flags) {
  OptimizerSettings& optimizer = settings.optimizer;
  ScheduleSettings& schedule = settings.schedule;
  Flags group;
  group.add_number({"--steps", "N", "Updates in the whole run, across resumes"}, settings.steps,
                   {1, step_counts.most});
  group.add_number({"--epochs", "N", "Passes over the data"}, settings.epochs, {1, 1e6});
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
                   lora_alpha, {1e-6, 1e6});
  group.add_number(
      {"--dpo-beta", "X", "For pairs: higher stays closer to the starting model (default: 0.1)"},
      settings.dpo_beta, {1e-6, 1e6});
  group.add_number({"--seed", "N", "Seed of the shuffle and of random weights"},
                   settings.batches.seed, {0, 9e18});
  group.add(
      {"--no-shuffle", "", "Take the rows in the file's order"},
      [this](const std::string& /*text*/) { settings.batches.shuffle = false; },
      Flags::Takes::nothing);
  group.add({"--eval-data", "PATH",
             "Rows whose loss is reported, and not trained on; may be given again"},
            path_adder(settings.eval_data), Flags::Takes::many_values);
  group.add_number({"--eval-fraction", "X", "Hold this part of --data out, and evaluate on it"},
                   settings.eval_fraction, {1e-9, 0.99});
  group.add_number({"--eval-every", "N",
                    "Steps between evaluations; 0 is only at the end (default: about a tenth of "
                    "the run with --eval-fraction, --keep-best or --patience, else 0)"},
                   settings.eval_every, step_counts);
  group.add_switch("--keep-best", "Export the step with the lowest eval loss, not the last",
                   settings.keeps_best);
  group.add_number({"--patience", "N", "End the run after N evaluations with no improvement"},
                   settings.patience, {1, step_counts.most});
  group.add({"--save-every", "N",
             "Steps between checkpoints, besides those saved by the clock; 0 is only at the end"},
            [this](const std::string& text) {
              settings.save_every = parse_number<int64_t>(text, step_counts);
              settings.saves_by_clock = settings.save_every > 0;
            });
  flags.adopt_noting(group, given);
}

}  // namespace shardlm
