#include "train/trainer.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <functional>
#include <stdexcept>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "comm/exchange.h"
#include "comm/profiled.h"
#include "model/parameters/initial_parameters.h"
#include "train/checkpoint/run_identity.h"
#include "train/checkpoint/run_output.h"
#include "train/checkpoint/save_clock.h"
#include "train/data/corpus.h"
#include "train/data/same_inputs.h"
#include "train/sharding/flat_values.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

constexpr std::string_view resume_advice = "Any earlier checkpoint is whole; try a lower --lr";
constexpr std::string_view restart_advice =
    "It ran on the checkpoint's own weights, so --resume with another --lr cannot help; try "
    "--precision f32, or start again with --overwrite and a lower --lr";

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

bool is_finite(const StepReport& report) {
  return std::isfinite(report.loss) && std::isfinite(report.grad_norm);
}

std::string message_of(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& thrown) {
    return thrown.what();
  }
}

bool is_due(int64_t every, int64_t step) {
  return every > 0 && step % every == 0;
}

// What the ranks settle after each update. The later one wins.
enum class Wish { go_on, save, stop };

class Trainer {
 public:
  Trainer(const TrainingJob& job, Strategy& strategy, const TrainingHooks& hooks)
      : settings_(job.settings),
        strategy_(strategy),
        hooks_(hooks),
        base_(open_base(strategy, job)),
        output_(job.output ? std::make_unique<RunOutput>(job, strategy, base_.spec) : nullptr),
        layout_(base_.spec, settings_.precision, settings_.lora),
        data_(strategy, job, base_.spec, settings_.data, settings_.batches, hooks.on_notice),
        total_steps_(settings_.steps.value_or(settings_.epochs * data_.order().steps_per_epoch())) {
    int64_t longest_example = data_.order().longest_example();
    if (!settings_.eval_data.empty()) {
      eval_data_.emplace(strategy, job, base_.spec, settings_.eval_data,
                         BatchSettings{.batch_size = 256, .shuffle = false}, hooks.on_notice);
      strategy.agree([&] { require_same_kind(data_.dataset(), eval_data_->dataset()); });
      longest_example = std::max(longest_example, eval_data_->order().longest_example());
    }
    model_ = strategy.wrap_model(base_.spec, layout_, longest_example);
    optimizer_ = strategy.wrap_optimizer(*model_);
    std::unique_ptr<SavedCheckpoint> checkpoint;
    if (output_) {
      checkpoint = output_->open(identify_run(settings_, base_.spec, *base_.parameters, data_),
                                 data_, total_steps_, optimizer_->own_state(), notices_);
      if (checkpoint) total_steps_ = std::max(total_steps_, checkpoint->state().steps_done);
    }
    strategy.agree([&] { load(checkpoint.get()); });
    model_->parameters().publish_all();
  }

  TrainingOutcome run() {
    on_main_worker(strategy_, [&] { announce(); });
    clock_ = SaveClock(output_ ? output_->interim_bytes() : 0);
    running_.lap();
    while (steps_done_ < total_steps_ && wish_ != Wish::stop) {
      StepReport report = update();
      const bool is_last = report.step == total_steps_;
      if (eval_data_ && (is_last || is_due(settings_.eval_every, report.step))) {
        report.eval_loss = evaluate(*eval_data_, report);
        check_finite_evaluation(report);
      }
      save_on_error([&] { record(report); });
      const Wish own = own_wish();
      wish_ = std::ranges::max(gather_values<Wish>(strategy_, {&own, 1}));
    }
    const bool is_complete = steps_done_ == total_steps_;
    save_last(is_complete ? Occasion::completion : Occasion::stop);
    return {steps_done_, is_complete};
  }

 private:
  void load(const SavedCheckpoint* checkpoint) {
    std::unique_ptr<ParameterSource> trained;
    if (checkpoint != nullptr) {
      trained = saved_values(*checkpoint, weights_kind);
      optimizer_->restore(*checkpoint);
      steps_loaded_ = checkpoint->state().steps_done;
      steps_done_ = steps_loaded_;
    } else if (settings_.lora) {
      trained = initial_adapter_parameters(settings_.batches.seed);
    }
    model_->parameters().load(trained ? *trained : *base_.parameters, *base_.parameters);
  }

  void notify(const std::string& notice) const {
    if (strategy_.is_main_worker() && hooks_.on_notice) hooks_.on_notice(notice);
  }

  void announce() {
    for (const std::string& notice : notices_) {
      notify(notice);
    }
    RunSummary summary = data_.summary();
    summary.trained_parameters = layout_.trained_parameters();
    summary.steps_done = steps_done_;
    summary.total_steps = total_steps_;
    if (hooks_.on_start) hooks_.on_start(summary);
    if (output_) output_->start();
  }

  StepReport update() {
    mark_phase(strategy_.queue(), "training");
    const Stopwatch watch;
    const double communication_before_s = strategy_.communication_seconds();
    const std::vector<Example> batch = data_.order().batch(steps_done_);
    const Example total = total_of(batch);
    StepReport report{
        .step = steps_done_ + 1,
        .total_steps = total_steps_,
        .epoch = static_cast<double>(steps_done_ + 1) /
                 static_cast<double>(data_.order().steps_per_epoch()),
        .learning_rate = learning_rate_at(settings_.schedule, steps_done_, total_steps_),
        .tokens = total.tokens,
        .targets = total.targets};

    // Every target weighs the same, whichever rank or micro-batch has it.
    const double scale = 1 / static_cast<double>(std::max<int64_t>(total.targets, 1));
    std::vector<TrainingTokens> micro_batches;
    save_on_error([&] { strategy_.agree([&] { micro_batches = read(data_, batch); }); });
    find_gradients(micro_batches, scale, report);
    check_finite(report);
    // The state is still that of the step before, and has just shown that a run can go on from it.
    const double saving_s = save_if_due();
    optimizer_->step(steps_done_, report.learning_rate, report.grad_norm);
    ++steps_done_;
    trial_ = {std::move(micro_batches.front()), scale};

    strategy_.barrier();
    report.seconds = watch.seconds() - saving_s;
    report.communication_seconds =
        sum_over_ranks(strategy_.communication_seconds() - communication_before_s) /
        strategy_.world_size();
    const int64_t peak_bytes = peak_resident_bytes();
    report.peak_resident_bytes = gather_values<int64_t>(strategy_, {&peak_bytes, 1});
    return report;
  }

  std::vector<TrainingTokens> read(const Corpus& data, std::span<const Example> batch) const {
    std::vector<TrainingTokens> micro_batches;
    for (const MicroBatch& micro_batch : strategy_.shard_data(batch)) {
      micro_batches.push_back(data.tokens_of(micro_batch));
    }
    return micro_batches;
  }

  // Fills in the loss and the gradient's norm.
  void find_gradients(std::span<const TrainingTokens> micro_batches, double scale,
                      StepReport& report) {
    double loss_sum = 0;
    for (const TrainingTokens& tokens : micro_batches) {
      loss_sum += model_->accumulate_gradients(
          tokens, static_cast<float>(scale),
          {&tokens == &micro_batches.front(), &tokens == &micro_batches.back()});
    }
    report.grad_norm = std::sqrt(sum_over_ranks(model_->parameters().finish_gradients()));
    report.loss = scale * sum_over_ranks(loss_sum);
  }

  void check_finite(const StepReport& report) {
    if (is_finite(report)) return;
    const bool follows_checkpoint = steps_done_ > 0 && !trial_;
    diverge(fmt::format("step {}: the {} is not finite, so training stopped without applying it",
                        report.step, std::isfinite(report.loss) ? "gradient" : "loss"),
            follows_checkpoint ? restart_advice : resume_advice);
  }

  void check_finite_evaluation(const StepReport& report) {
    if (std::isfinite(*report.eval_loss)) return;
    const std::string what = fmt::format("step {}: the eval loss is not finite", report.step);
    // The fault may lie in the held-out rows. Such a state replaces none, but is better than none.
    if (output_ && output_->has_nothing_saved()) {
      save_on_error([&] { fail(what + ". Check --eval-data, or try a lower --lr"); }, &report);
    }
    diverge(what + ", so training stopped without saving");
  }

  // Where no next step will show that the weights still work, a part of the last one is run again.
  void check_last_update() {
    mark_phase(strategy_.queue(), "saving");
    StepReport report;
    find_gradients({&trial_->tokens, 1}, trial_->scale, report);
    if (is_finite(report)) return;
    diverge(fmt::format("after step {} the {} is not finite, so training stopped without saving",
                        steps_done_, std::isfinite(report.loss) ? "gradient" : "loss"));
  }

  void diverge(const std::string& what, std::string_view advice = resume_advice) {
    if (output_) output_->take_back_new_settings(steps_done_);
    fail(fmt::format("{}. {}", what, advice));
  }

  void fail(const std::string& message) {
    strategy_.agree([&] { throw std::runtime_error(message); });
  }

  double evaluate(Corpus& data, const StepReport& report) {
    mark_phase(strategy_.queue(), "evaluation");
    double loss_sum = 0;
    for (int64_t batch = 0; batch < data.order().steps_per_epoch(); ++batch) {
      std::vector<TrainingTokens> micro_batches;
      save_on_error(
          [&] { strategy_.agree([&] { micro_batches = read(data, data.order().batch(batch)); }); },
          &report);
      for (const TrainingTokens& tokens : micro_batches) {
        loss_sum += model_->evaluate(tokens);
        // Ranks that share no weights would otherwise drift apart, past a wait's deadline.
        strategy_.barrier();
      }
    }
    return sum_over_ranks(loss_sum) / static_cast<double>(data.summary().targets);
  }

  void record(const StepReport& report) {
    on_main_worker(strategy_, [&] {
      if (output_) output_->record(report);
      if (hooks_.on_step) hooks_.on_step(report);
    });
  }

  Wish own_wish() const {
    if (hooks_.should_stop && hooks_.should_stop()) return Wish::stop;
    const double share_done = static_cast<double>(steps_done_ - steps_loaded_) /
                              static_cast<double>(total_steps_ - steps_loaded_);
    const bool is_time = settings_.saves_by_clock && strategy_.is_main_worker() &&
                         clock_.is_due(running_.seconds(), share_done);
    return is_time ? Wish::save : Wish::go_on;
  }

  // Returns the seconds that it took.
  double save_if_due() {
    const bool is_asked = is_due(settings_.save_every, steps_done_);
    if (!output_ || !trial_ || (!is_asked && wish_ != Wish::save)) return 0;
    const Stopwatch watch;
    mark_phase(strategy_.queue(), "saving");
    if (is_asked) save(Occasion::steps);
    if (wish_ == Wish::save) {
      // A disk that is full now may have room again, and stopping would lose the steps for certain.
      if (const std::exception_ptr error = shared_error_of([&] { save(Occasion::clock); })) {
        notify(fmt::format("step {} could not be saved, and training goes on: {}", steps_done_,
                           message_of(error)));
      }
      clock_.note_save(running_.seconds(), watch.seconds());
    }
    mark_phase(strategy_.queue(), "training");
    return watch.seconds();
  }

  void save(Occasion occasion) { output_->save(steps_done_, optimizer_->own_state(), occasion); }

  void save_last(Occasion occasion) {
    if (!output_) return;
    if (trial_) check_last_update();
    mark_phase(strategy_.queue(), "saving");
    save(occasion);
  }

  // The error of `work`, if all ranks have it and so can still save together. Others pass through.
  std::exception_ptr shared_error_of(const std::function<void()>& work) const {
    try {
      work();
    } catch (const AgreedInputError&) {
      return std::current_exception();
    } catch (const AgreedFailure&) {
      return std::current_exception();
    } catch (const std::exception&) {
      if (strategy_.world_size() > 1) throw;
      return std::current_exception();
    }
    return nullptr;
  }

  // For work that leaves the state as it is. `unrecorded` is a step that the log still lacks.
  void save_on_error(const std::function<void()>& work, const StepReport* unrecorded = nullptr) {
    const std::exception_ptr error = shared_error_of(work);
    if (!error) return;
    if (output_ && trial_) {
      if (unrecorded != nullptr) shared_error_of([&] { record(*unrecorded); });
      const std::exception_ptr unsaved = shared_error_of([&] { save_last(Occasion::error); });
      notify(unsaved
                 ? fmt::format("step {} could not be saved: {}", steps_done_, message_of(unsaved))
                 : fmt::format("step {} is saved, and --resume goes on from there", steps_done_));
      // The first rank to report the error ends the others.
      strategy_.barrier();
    }
    std::rethrow_exception(error);
  }

  // In rank order, so every rank gets the same bits.
  double sum_over_ranks(double own) {
    double sum = 0;
    for (const double term : gather_values<double>(strategy_, {&own, 1})) {
      sum += term;
    }
    return sum;
  }

  struct Trial {
    TrainingTokens tokens;
    double scale = 0;
  };

  const TrainSettings& settings_;
  Strategy& strategy_;
  const TrainingHooks& hooks_;
  BaseModel base_;
  // Null for a run that saves nothing.
  std::unique_ptr<RunOutput> output_;
  FlatLayout layout_;
  Corpus data_;
  std::optional<Corpus> eval_data_;
  int64_t total_steps_;
  int64_t steps_loaded_ = 0;
  int64_t steps_done_ = 0;
  // The last update's first micro-batch. Unset until this process has made an update.
  std::optional<Trial> trial_;
  Wish wish_ = Wish::go_on;
  Stopwatch running_;
  SaveClock clock_{0};
  std::vector<std::string> notices_;
  std::unique_ptr<ShardedModel> model_;
  std::unique_ptr<Optimizer> optimizer_;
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
