#include "cli/train_summary.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/shell_word.h"
#include "measure/table.h"

namespace shardlm {
namespace {

std::string describe_rows(int64_t rows, bool has_pairs) {
  return has_pairs ? fmt::format("{} of 2 rows", counted(rows / 2, "pair")) : counted(rows, "row");
}

std::string describe_training_losses(const RunHistory& history) {
  if (!history.first_loss || !history.last_loss) return "";
  const LossAt& first = *history.first_loss;
  const LossAt& last = *history.last_loss;
  return fmt::format(
      "Training loss: {:.4f} at step {}{}\n", first.loss, first.step,
      last.step == first.step ? "" : fmt::format(", {:.4f} at step {}", last.loss, last.step));
}

std::string describe_evaluated(const LossAt& evaluation) {
  return evaluation.step == 0
             ? fmt::format("{:.4f} before training", evaluation.loss)
             : fmt::format("{:.4f} after step {}", evaluation.loss, evaluation.step);
}

std::string describe_eval_losses(const RunHistory& history) {
  if (!history.last_eval) return "";
  const std::optional<LossAt>& first = history.first_eval;
  std::string text =
      fmt::format("Held-out loss: {}{}\n", first ? describe_evaluated(*first) + ", " : "",
                  describe_evaluated(*history.last_eval));
  if (!history.best_eval) return text;
  const LossAt& best = *history.best_eval;
  text += fmt::format("Best step: {}, with a held-out loss of {:.4f}", best.step, best.loss);
  if (first && best.loss >= first->loss) {
    text += ", which is no better than at the start";
  } else if (!history.keeps_best && best.step != history.last_eval->step) {
    text += "; --keep-best would have exported it";
  }
  return text + '\n';
}

std::string describe_stop(const TrainingJob& job, const TrainingOutcome& outcome) {
  if (!outcome.is_complete) {
    return fmt::format(
        "Stopped after step {}, with a checkpoint in {}. Continue it with --resume\n",
        outcome.steps_done, shell_word(job.output->string()));
  }
  if (!outcome.history.has_run_out_of(job.settings.patience)) return "";
  return fmt::format("Ended after step {}, as {} brought no improvement (--patience)\n",
                     outcome.steps_done, counted(outcome.history.evals_since_best, "evaluation"));
}

std::string flags_to_run_result(const TrainingJob& job) {
  const std::string output = shell_word(job.output->string());
  if (!job.settings.lora) return "--model " + output;
  const std::optional<WeightFormat> base = job.settings.base_format;
  return fmt::format("--model {} --adapter {}{}", shell_word(job.model_name), output,
                     base && !is_coded(*base) ? fmt::format(" --weights {}", name_of(*base)) : "");
}

}  // namespace

std::string describe_start(const RunSummary& run, const TrainSettings& settings, int ranks) {
  const std::string idle_rows = run.rows_without_targets > 0
                                    ? fmt::format(", {} with no targets", run.rows_without_targets)
                                    : "";
  std::string base;
  if (const auto format = settings.base_format) {
    base =
        fmt::format(", on a base in {},", is_coded(*format) ? "its own types" : name_of(*format));
  }
  std::string text = fmt::format(
      "Training {} parameters in {}{} with {} on {}\n"
      "{} ({} cut{}), {} tokens, {} targets; {} steps with a batch of {}",
      format_count(run.trained_parameters), name_of(settings.precision), base,
      name_of(settings.execution.strategy), counted(ranks, "rank"),
      describe_rows(run.rows, run.has_pairs), run.cut_rows, idle_rows, run.tokens, run.targets,
      run.total_steps, settings.batches.batch_size);
  if (run.eval_rows > 0) {
    text += fmt::format("\nEvaluating on {}, at the start{} and at the end",
                        describe_rows(run.eval_rows, run.has_pairs),
                        0 < run.eval_every && run.eval_every < run.total_steps
                            ? fmt::format(", every {}", counted(run.eval_every, "step"))
                            : "");
  }
  return text + (run.steps_done > 0 ? fmt::format("\nResuming after step {}", run.steps_done) : "");
}

bool can_chat(const TrainingJob& job) {
  if (job.settings.rows.chat_template) return true;
  try {
    job.text().open_template();
    return true;
  } catch (const InputError&) {
    return false;
  }
}

std::string describe_end(const TrainingJob& job, const TrainingOutcome& outcome, bool chats) {
  const RunHistory& history = outcome.history;
  std::string which = outcome.is_complete ? "" : " so far";
  if (const auto kept = history.kept_step()) which = fmt::format(" of step {}", *kept);
  std::string text = describe_training_losses(history) + describe_eval_losses(history) +
                     describe_stop(job, outcome);
  if (outcome.is_paused) return text;
  return text + fmt::format("Saved the {}{}. Try: shardlm generate {} {}--prompt Hello\n",
                            job.settings.lora ? "adapter" : "model", which,
                            flags_to_run_result(job), chats ? "--chat " : "");
}

}  // namespace shardlm
