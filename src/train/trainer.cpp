#include "train/trainer.h"

#include <chrono>
#include <cmath>
#include <stdexcept>

#include "base/error.h"
#include "comm/profiled.h"
#include "model/export.h"
#include "model/initial_parameters.h"
#include "train/corpus.h"
#include "train/flat_values.h"
#include "train/run_identity.h"
#include "train/run_log.h"
#include "train/same_inputs.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::string_view resume_advice = "Any earlier checkpoint is whole; try a lower --lr";
constexpr std::string_view restart_advice =
    "The checkpoint of the step before has itself diverged, so --resume cannot help; start again "
    "with --overwrite and a lower --lr";

struct BaseModel {
  ModelSpec spec;
  std::unique_ptr<ParameterSource> parameters;
};

BaseModel open_base(Strategy& strategy, const TrainingJob& job) {
  BaseModel base;
  strategy.agree([&] {
    base.spec = read_trainable_spec(job.model_folder);
    base.parameters = job.settings.from_scratch ? initial_parameters(job.model_folder, base.spec,
                                                                     job.settings.batches.seed)
                                                : open_checkpoint(job.model_folder, base.spec);
  });
  return base;
}

Example total_of(std::span<const Example> batch) {
  Example total;
  for (const Example& example : batch) {
    total.tokens += example.tokens;
    total.targets += example.targets;
  }
  return total;
}

bool is_due(int64_t every, int64_t step) {
  return every > 0 && step % every == 0;
}

class Trainer {
 public:
  Trainer(const TrainingJob& job, Strategy& strategy, const TrainingHooks& hooks)
      : job_(job),
        settings_(job.settings),
        strategy_(strategy),
        hooks_(hooks),
        base_(open_base(strategy, job)),
        layout_(base_.spec, settings_.precision, settings_.lora),
        data_(strategy, job, base_.spec, settings_.data, settings_.batches),
        total_steps_(settings_.steps.value_or(settings_.epochs * data_.order().steps_per_epoch())) {
    int64_t longest_example = data_.order().longest_example();
    if (settings_.eval_data) {
      eval_data_.emplace(strategy, job, base_.spec, *settings_.eval_data,
                         BatchSettings{.batch_size = 256, .shuffle = false});
      longest_example = std::max(longest_example, eval_data_->order().longest_example());
    }
    model_ = strategy.wrap_model(base_.spec, layout_, longest_example);
    optimizer_ = strategy.wrap_optimizer(*model_);
    state_.identity = identify_run(settings_, base_.spec, *base_.parameters, data_);
    const std::unique_ptr<SavedCheckpoint> checkpoint = find_resume_point();
    strategy.agree([&] { load(checkpoint.get()); });
    model_->parameters().publish_all();
  }

  TrainingOutcome run() {
    on_main_worker(strategy_, [&] { announce(); });
    while (state_.steps_done < total_steps_) {
      StepReport report = update();
      const bool is_last = report.step == total_steps_;
      if (eval_data_ && (is_last || is_due(settings_.eval_every, report.step))) {
        report.eval_loss = evaluate(*eval_data_);
        check_finite_evaluation(report);
      }
      on_main_worker(strategy_, [&] { record(report); });
      const bool stops = !is_last && sum_over_ranks(wants_to_stop() ? 1 : 0) > 0;
      if (is_last || stops || is_due(settings_.save_every, report.step)) save();
      if (stops) return {state_.steps_done, false};
    }
    on_main_worker(strategy_, [&] { export_result(); });
    return {state_.steps_done, true};
  }

 private:
  std::unique_ptr<SavedCheckpoint> find_resume_point() {
    if (!job_.resume || !job_.output) return nullptr;
    std::unique_ptr<SavedCheckpoint> checkpoint;
    strategy_.agree([&] { checkpoint = find_checkpoint(*job_.output); });
    const int64_t own_steps = checkpoint ? checkpoint->state().steps_done : 0;
    state_.steps_done = own_steps;
    strategy_.broadcast(std::as_writable_bytes(std::span(&state_.steps_done, 1)));
    strategy_.agree([&] {
      if (own_steps != state_.steps_done) {
        throw InputError(
            "{}: ranks 0 and {} see different checkpoints. It must be on a file system "
            "that all hosts share",
            job_.output->string(), strategy_.rank());
      }
      if (!checkpoint) return;
      notices_ = compare_runs(checkpoint->state().identity, state_.identity);
      if (own_steps > total_steps_) {
        throw InputError(
            "--resume: the checkpoint is at step {}, past this run's {} steps. --steps "
            "and --epochs count across resumes",
            own_steps, total_steps_);
      }
    });
    return checkpoint;
  }

  void load(const SavedCheckpoint* checkpoint) {
    std::unique_ptr<ParameterSource> trained;
    if (checkpoint != nullptr) {
      trained = saved_values(*checkpoint, weights_kind);
      optimizer_->restore(*checkpoint);
      saved_step_ = state_.steps_done;
    } else if (settings_.lora) {
      trained = initial_adapter_parameters(settings_.batches.seed);
    }
    model_->parameters().load(trained ? *trained : *base_.parameters, *base_.parameters);
  }

  void announce() {
    for (const std::string& notice : notices_) {
      if (hooks_.on_notice) hooks_.on_notice(notice);
    }
    RunSummary summary = data_.summary();
    summary.trained_parameters = layout_.trained_parameters();
    summary.steps_done = state_.steps_done;
    summary.total_steps = total_steps_;
    if (hooks_.on_start) hooks_.on_start(summary);
    if (job_.output) log_ = open_run_log(*job_.output, state_.steps_done);
  }

  StepReport update() {
    mark_phase(strategy_.queue(), "training");
    const Clock::time_point start = Clock::now();
    const double communication_before_s = strategy_.communication_seconds();
    const std::vector<Example> batch = data_.order().batch(state_.steps_done);
    const Example total = total_of(batch);
    StepReport report{
        .step = state_.steps_done + 1,
        .total_steps = total_steps_,
        .epoch = static_cast<double>(state_.steps_done + 1) /
                 static_cast<double>(data_.order().steps_per_epoch()),
        .learning_rate = learning_rate_at(settings_.schedule, state_.steps_done, total_steps_),
        .tokens = total.tokens,
        .targets = total.targets};

    // Every target weighs the same, whichever rank or micro-batch has it.
    const double scale = 1 / static_cast<double>(std::max<int64_t>(total.targets, 1));
    const std::vector<MicroBatch> micro_batches = strategy_.shard_data(batch);
    double loss_sum = 0;
    for (const MicroBatch& micro_batch : micro_batches) {
      loss_sum += model_->accumulate_gradients(
          data_.tokens_of(micro_batch), static_cast<float>(scale),
          {&micro_batch == &micro_batches.front(), &micro_batch == &micro_batches.back()});
    }
    report.grad_norm = std::sqrt(sum_over_ranks(model_->parameters().finish_gradients()));
    report.loss = scale * sum_over_ranks(loss_sum);
    check_finite(report);
    optimizer_->step(state_.steps_done, report.learning_rate, report.grad_norm);
    ++state_.steps_done;

    strategy_.barrier();
    report.seconds = std::chrono::duration<double>(Clock::now() - start).count();
    report.communication_seconds =
        sum_over_ranks(strategy_.communication_seconds() - communication_before_s) /
        strategy_.world_size();
    const int64_t peak_bytes = peak_resident_bytes();
    report.peak_resident_bytes = gather_values<int64_t>(strategy_, {&peak_bytes, 1});
    return report;
  }

  void check_finite(const StepReport& report) {
    if (std::isfinite(report.loss) && std::isfinite(report.grad_norm)) return;
    // This step ran on the very weights that were saved, which no learning rate can change.
    const bool follows_checkpoint = saved_step_ == state_.steps_done;
    fail(fmt::format("step {}: the {} is not finite, so training stopped without applying it. {}",
                     report.step, std::isfinite(report.loss) ? "gradient" : "loss",
                     follows_checkpoint ? restart_advice : resume_advice));
  }

  void check_finite_evaluation(const StepReport& report) {
    if (std::isfinite(*report.eval_loss)) return;
    fail(fmt::format("step {}: the eval loss is not finite, so training stopped without saving. {}",
                     report.step, resume_advice));
  }

  void fail(const std::string& message) {
    strategy_.agree([&] { throw std::runtime_error(message); });
  }

  double evaluate(Corpus& data) {
    mark_phase(strategy_.queue(), "evaluation");
    double loss_sum = 0;
    for (int64_t batch = 0; batch < data.order().steps_per_epoch(); ++batch) {
      for (const MicroBatch& micro_batch : strategy_.shard_data(data.order().batch(batch))) {
        loss_sum += model_->evaluate(data.tokens_of(micro_batch));
        // Ranks that share no weights would otherwise drift apart, past a wait's deadline.
        strategy_.barrier();
      }
    }
    return sum_over_ranks(loss_sum) / static_cast<double>(data.summary().targets);
  }

  void record(const StepReport& report) {
    if (log_) log_->append(report);
    if (hooks_.on_step) hooks_.on_step(report);
  }

  bool wants_to_stop() const { return hooks_.should_stop && hooks_.should_stop(); }

  void save() {
    mark_phase(strategy_.queue(), "saving");
    if (!job_.output) return;
    const std::filesystem::path& output = *job_.output;
    on_main_worker(strategy_, [&] {
      log_->sync();
      begin_checkpoint(output, state_.steps_done);
    });
    try {
      strategy_.agree([&] {
        write_checkpoint_shard(output, state_.steps_done, strategy_.rank(), strategy_.queue(),
                               optimizer_->own_state());
      });
    } catch (const std::runtime_error&) {
      // Every rank does it, since the first to report the error ends the others.
      discard_unfinished_checkpoint(output);
      throw;
    }
    on_main_worker(strategy_, [&] { commit_checkpoint(output, state_, strategy_.world_size()); });
    saved_step_ = state_.steps_done;
  }

  // From the last checkpoint, so that no rank has to gather the model.
  void export_result() const {
    mark_phase(strategy_.queue(), "saving");
    if (!job_.output) return;
    const std::unique_ptr<SavedCheckpoint> checkpoint = find_checkpoint(*job_.output);
    invariant(checkpoint != nullptr, "a finished run has a checkpoint");
    const auto weights = saved_values(*checkpoint, weights_kind);
    const ExportSettings target{job_.model_folder, job_.model_name, settings_.rows.chat_template,
                                *job_.output};
    if (settings_.lora) {
      export_adapter(target, base_.spec, *settings_.lora, *weights);
    } else {
      export_model(target, base_.spec, *weights, activation_dtype(settings_.precision));
    }
  }

  // In rank order, so every rank gets the same bits.
  double sum_over_ranks(double own) {
    double sum = 0;
    for (const double term : gather_values<double>(strategy_, {&own, 1})) {
      sum += term;
    }
    return sum;
  }

  const TrainingJob& job_;
  const TrainSettings& settings_;
  Strategy& strategy_;
  const TrainingHooks& hooks_;
  BaseModel base_;
  FlatLayout layout_;
  Corpus data_;
  std::optional<Corpus> eval_data_;
  int64_t total_steps_;
  RunState state_;
  std::optional<int64_t> saved_step_;
  std::vector<std::string> notices_;
  std::unique_ptr<ShardedModel> model_;
  std::unique_ptr<Optimizer> optimizer_;
  std::unique_ptr<RunLog> log_;
};

}  // namespace

TrainingOutcome train(const TrainingJob& job, Communicator& communicator, Device& device,
                      const std::vector<double>& shares, const TrainingHooks& hooks) {
  check_same_inputs(communicator, job);
  const std::unique_ptr<Strategy> strategy =
      make_strategy(job.settings, communicator, device, shares);
  strategy->init();
  const TrainingOutcome outcome = Trainer(job, *strategy, hooks).run();
  strategy->clean_up();
  return outcome;
}

}  // namespace shardlm
