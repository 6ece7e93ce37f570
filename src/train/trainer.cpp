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
#include "model/adapters/adapter.h"
#include "model/families/family.h"
#include "train/batch_runner.h"
#include "train/checkpoint/run_identity.h"
#include "train/checkpoint/run_output.h"
#include "train/checkpoint/save_clock.h"
#include "train/data/corpus.h"
#include "train/data/same_inputs.h"
#include "train/evaluation.h"
#include "train/objectives/start_losses.h"
#include "train/sharding/flat_values.h"
#include "train/trainable.h"

namespace shardlm {
namespace {

constexpr std::string_view resume_advice = "Any earlier checkpoint is whole; try a lower --lr";
constexpr std::string_view restart_advice =
    "It ran on the checkpoint's own weights, so --resume with another --lr cannot help; try "
    "--precision f32, or start again with --overwrite and a lower --lr";

BaseModel open_base(Strategy& strategy, const TrainingJob& job) {
  BaseModel base;
  strategy.agree([&] { base = open_base_model(job.model_folder, job.settings); });
  return base;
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
        output_(job.output
                    ? std::make_unique<RunOutput>(job, strategy, base_.spec, *base_.parameters)
                    : nullptr),
        layout_(base_.spec, settings_),
        data_(strategy, job, base_.spec, hooks.on_notice),
        eval_data_(data_.evaluation()),
        total_steps_(settings_.steps.value_or(settings_.epochs * data_.order().steps_per_epoch())),
        history_{.evaluated = describe_evaluation(eval_data_, settings_),
                 .keeps_best = settings_.keeps_best} {
    strategy.agree([&] {
      if (!settings_.dpo_beta || data_.has_preferences()) return;
      throw InputError("--dpo-beta needs rows with chosen and rejected");
    });
    int64_t longest_example = data_.order().longest_example();
    if (eval_data_ != nullptr) {
      longest_example = std::max(longest_example, eval_data_->order().longest_example());
    }
    model_ = strategy.wrap_model(base_.spec, layout_, longest_example, data_.has_preferences());
    runner_.emplace(strategy, *model_, base_.spec, data_, settings_);
    if (eval_data_ != nullptr)
      eval_runner_.emplace(strategy, *model_, base_.spec, *eval_data_, settings_);
    optimizer_ = strategy.wrap_optimizer(*model_);
    std::unique_ptr<SavedCheckpoint> checkpoint;
    if (output_) {
      checkpoint = output_->open(identify_run(settings_, base_.spec, *base_.parameters, data_),
                                 data_, total_steps_, optimizer_->own_state(), history_, notices_);
      if (checkpoint) total_steps_ = std::max(total_steps_, checkpoint->state().steps_done);
    }
    eval_every_ = choose_eval_every(settings_, data_.summary(), eval_data_,
                                    data_.order().steps_per_epoch(), total_steps_);
    if (checkpoint) steps_done_ = steps_loaded_ = checkpoint->state().steps_done;
    if (data_.has_preferences() && !settings_.lora) find_references(job);
    load(checkpoint.get());
  }

  TrainingOutcome run() {
    on_main_worker(strategy_, [&] { announce(); });
    data_.keep_summary();
    if (eval_data_ != nullptr && !history_.first_eval && !is_complete()) evaluate_start();
    clock_ = SaveClock(output_ ? output_->interim_bytes() : 0);
    running_.lap();
    while (!is_complete() && wish_ != Wish::stop) {
      std::optional<StepReport> updated = update();
      if (!updated) return {.steps_done = steps_done_, .is_paused = true, .history = history_};
      StepReport& report = *updated;
      history_.add_update({report.step, report.loss});
      const bool is_last = report.step == total_steps_;
      if (eval_data_ != nullptr && (is_last || is_due(eval_every_, report.step))) {
        const Scores scores = evaluate(*eval_data_, report, [] { return true; }).value_or(Scores());
        report.eval_loss = scores.loss;
        report.eval_preferences = scores.preferences;
        check_finite_evaluation(report);
        history_.add_evaluation({report.step, scores.loss});
        // Readers of the log know a run that has ended by this.
        if (is_complete()) report.total_steps = report.step;
      }
      save_on_error([&] { record(report); });
      wish_ = agreed_wish();
    }
    save_last(is_complete() ? Occasion::completion : Occasion::stop);
    return {.steps_done = steps_done_, .is_complete = is_complete(), .history = history_};
  }

 private:
  bool is_complete() const {
    return steps_done_ == total_steps_ || history_.has_run_out_of(settings_.patience);
  }

  // A stop does not wait for it. A loss that is not finite is reported by those that follow.
  void evaluate_start() {
    const auto goes_on = [&] { return agreed_wish() != Wish::stop; };
    const std::optional<Scores> scores = evaluate(*eval_data_, {}, goes_on);
    if (scores && std::isfinite(scores->loss)) history_.first_eval = {steps_done_, scores->loss};
  }

  void load(const SavedCheckpoint* checkpoint) {
    const ParameterSource& base = *base_.parameters;
    const OnProgress on_progress =
        strategy_.is_main_worker() && hooks_.show_loading ? hooks_.show_loading() : nullptr;
    const MeasuredInputs measured = strategy_.calibrate(base_.spec, base, on_progress);
    ShardedParameters& parameters = model_->parameters();
    strategy_.agree([&] {
      std::unique_ptr<ParameterSource> trained;
      if (settings_.lora) {
        trained =
            adapter_starting_values(base, base_.spec, *settings_.lora, settings_.batches.seed);
        parameters.load_start(*trained);
      }
      if (checkpoint != nullptr) {
        trained = saved_values(*checkpoint, weights_kind);
        optimizer_->restore(*checkpoint);
      }
      parameters.load(trained ? *trained : base, base, on_progress);
      model_->load_quantized(base, measured, on_progress);
    });
    parameters.publish_all();
  }

  void find_references(const TrainingJob& job) {
    const int64_t epoch = data_.order().steps_per_epoch();
    // By the end of the next whole epoch, every pair has come up.
    const Range steps{steps_done_, std::min(total_steps_, round_up(steps_done_, epoch) + epoch)};
    std::vector<UpcomingBatches> work{{data_, *runner_, steps}};
    if (eval_data_ != nullptr) {
      work.push_back({*eval_data_, *eval_runner_, {0, eval_data_->order().steps_per_epoch()}});
    }
    const ParameterSource& base = *base_.parameters;
    const StartModel start{base_.spec, base, settings_.precision, [&] {
                             strategy_.agree([&] { model_->parameters().load(base, base); });
                             model_->parameters().publish_all();
                           }};
    find_start_losses(strategy_, work, start, job.output, std::bind_front(&Trainer::notify, this));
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
    summary.eval_every = eval_every_;
    if (hooks_.on_start) hooks_.on_start(summary);
    if (output_) output_->start();
  }

  // Nothing if the run pauses instead.
  std::optional<StepReport> update() {
    mark_phase(strategy_.queue(), "training");
    const Stopwatch watch;
    const double communication_before_s = strategy_.communication_seconds();
    BatchTokens batch;
    save_on_error(
        [&] { strategy_.agree([&] { batch = runner_->read(data_.order().batch(steps_done_)); }); });
    StepReport report{
        .step = steps_done_ + 1,
        .total_steps = total_steps_,
        .epoch = static_cast<double>(steps_done_ + 1) /
                 static_cast<double>(data_.order().steps_per_epoch()),
        .learning_rate = learning_rate_at(settings_.schedule, steps_done_, total_steps_),
        .tokens = batch.totals.tokens,
        .targets = batch.totals.targets};

    runner_->find_gradients(batch, report);
    check_finite(report);
    // The state is still that of the step before, and has just shown that a run can go on from it.
    const double saving_s = save_if_due();
    if (agrees_to_pause()) return std::nullopt;
    optimizer_->step(steps_done_, report.learning_rate, report.grad_norm);
    ++steps_done_;
    batch.parts.resize(1);
    trial_ = std::move(batch);

    strategy_.barrier();
    report.seconds = watch.seconds() - saving_s;
    report.communication_seconds =
        sum_over_ranks(strategy_, strategy_.communication_seconds() - communication_before_s) /
        strategy_.world_size();
    const int64_t peak_bytes = peak_resident_bytes();
    report.peak_resident_bytes = gather_values<int64_t>(strategy_, {&peak_bytes, 1});
    return report;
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
    runner_->find_gradients(*trial_, report);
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

  std::optional<Scores> evaluate(Corpus& data, const StepReport& report,
                                 const std::function<bool()>& goes_on) {
    mark_phase(strategy_.queue(), "evaluation");
    Tally tally;
    BatchTotals totals;
    for (int64_t step = 0; step < data.order().steps_per_epoch(); ++step) {
      BatchTokens batch;
      save_on_error(
          [&] { strategy_.agree([&] { batch = eval_runner_->read(data.order().batch(step)); }); },
          &report);
      if (!eval_runner_->evaluate(batch, tally, goes_on)) return std::nullopt;
      totals.add(batch.examples);
    }
    return eval_runner_->scores(tally, totals);
  }

  void record(const StepReport& report) {
    on_main_worker(strategy_, [&] {
      if (output_) output_->record(report);
      if (hooks_.on_step) hooks_.on_step(report);
    });
  }

  Wish agreed_wish() {
    const Wish own = own_wish();
    return std::ranges::max(gather_values<Wish>(strategy_, {&own, 1}));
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
    const bool is_asked =
        is_due(settings_.save_every, steps_done_) || history_.kept_step() == steps_done_;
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

  bool agrees_to_pause() {
    // Not at the checkpoint that it started from, so that every job gets somewhere.
    if (!output_ || !trial_ || !output_->has_saved(steps_done_)) return false;
    bool is_wanted = strategy_.is_main_worker() && hooks_.should_pause && hooks_.should_pause();
    strategy_.broadcast(std::as_writable_bytes(std::span(&is_wanted, 1)));
    // A stop comes first, as it owes an export.
    return is_wanted && agreed_wish() != Wish::stop;
  }

  void save(Occasion occasion) {
    output_->save(steps_done_, history_, optimizer_->own_state(), occasion);
    if (strategy_.is_main_worker() && hooks_.on_save) hooks_.on_save();
  }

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

  const TrainSettings& settings_;
  Strategy& strategy_;
  const TrainingHooks& hooks_;
  BaseModel base_;
  // Null for a run that saves nothing.
  std::unique_ptr<RunOutput> output_;
  FlatLayout layout_;
  Corpus data_;
  // May be null.
  Corpus* eval_data_;
  int64_t total_steps_;
  RunHistory history_;
  int64_t eval_every_ = 0;
  int64_t steps_loaded_ = 0;
  int64_t steps_done_ = 0;
  // The last update's first micro-batch. Unset until this process has made an update.
  std::optional<BatchTokens> trial_;
  Wish wish_ = Wish::go_on;
  Stopwatch running_;
  SaveClock clock_{0};
  std::vector<std::string> notices_;
  std::unique_ptr<ShardedModel> model_;
  std::unique_ptr<Optimizer> optimizer_;
  std::optional<BatchRunner> runner_;
  std::optional<BatchRunner> eval_runner_;
};

}  // namespace

TrainingOutcome train(const TrainingJob& job, Communicator& communicator, Device& device,
                      const std::vector<double>& shares, const TrainingHooks& hooks) {
  check_same_inputs(communicator, job);
  TrainingJob settled = job;
  agree(communicator, [&] {
    settled.settings =
        settle_for_device(job.settings, read_model_spec(job.model_folder), device.is_host());
  });
  const std::unique_ptr<Strategy> strategy =
      make_strategy(settled.settings, communicator, device, shares);
  strategy->init();
  const TrainingOutcome outcome = Trainer(settled, *strategy, hooks).run();
  strategy->clean_up();
  return outcome;
}

}  // namespace shardlm
