#include "train/run_history.h"

#include "base/error.h"

namespace shardlm {

void RunHistory::add_update(LossAt update) {
  if (!first_loss) first_loss = update;
  last_loss = update;
}

void RunHistory::add_evaluation(LossAt evaluation) {
  last_eval = evaluation;
  ++evals_since_best;
  if (best_eval && evaluation.loss >= best_eval->loss) return;
  best_eval = evaluation;
  evals_since_best = 0;
}

std::optional<int64_t> RunHistory::kept_step() const {
  return keeps_best && best_eval ? std::optional(best_eval->step) : std::nullopt;
}

bool RunHistory::has_run_out_of(std::optional<int64_t> patience) const {
  return patience && evals_since_best >= *patience;
}

void RunHistory::resume(const RunHistory& saved, int64_t steps_done, bool has_export,
                        std::vector<std::string>& notices) {
  const std::optional<LossAt>& best = saved.best_eval;
  const bool is_past_best = best && best->step != steps_done;
  const bool is_best_exported = saved.keeps_best && has_export;
  if (best && is_best_exported && !keeps_best) {
    throw InputError(
        "--resume: the export is that of step {}, the best, and this run would replace it. Give "
        "--keep-best again, or move the export's files elsewhere",
        best->step);
  }
  if (is_past_best && is_best_exported && evaluated != saved.evaluated) {
    throw InputError(
        "--resume: the export is that of step {}, the best, and with another evaluation this run "
        "would replace it. Evaluate as before, or move the export's files elsewhere",
        best->step);
  }
  first_loss = saved.first_loss;
  last_loss = saved.last_loss;
  if (evaluated != saved.evaluated) {
    if (best && !evaluated.empty()) {
      notices.emplace_back("the evaluation has changed, so the best step is chosen afresh");
    }
    return;
  }
  first_eval = saved.first_eval;
  last_eval = saved.last_eval;
  if (is_past_best && keeps_best && !is_best_exported) {
    notices.push_back(fmt::format(
        "the weights of step {}, the best so far, are gone, so the best step is chosen afresh",
        best->step));
    if (last_eval && last_eval->step == steps_done) best_eval = last_eval;
    return;
  }
  best_eval = best;
  evals_since_best = saved.evals_since_best;
}

}  // namespace shardlm
