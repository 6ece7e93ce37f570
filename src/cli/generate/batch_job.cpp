#include "cli/generate/batch_job.h"

#include "cli/console.h"
#include "cli/progress_line.h"
#include "formats/files/durable_file.h"
#include "launch/failure.h"
#include "launch/output.h"
#include "launch/signals.h"
#include "serve/batch/result.h"
#include "serve/batch/run.h"

namespace shardlm {
namespace {

std::string batch_time_left(double seconds) {
  const auto minutes = static_cast<int64_t>(seconds / 60);
  if (minutes < 2) return fmt::format("{:.0f} s", seconds);
  return minutes < 120 ? fmt::format("{} min", minutes) : fmt::format("{:.1f} h", seconds / 3600);
}

class BatchJob {
 public:
  BatchJob(const GenerateRun& run, const BatchJobFiles& files)
      : run_(run),
        name_(files.output),
        overwrites_(files.earlier == batch::Earlier::overwrite),
        has_ids_(run.json || !run.tokenizer),
        input_(files.input),
        left_(input_.lines()),
        output_(files.output, files.earlier, input_, run.console),
        fingerprint_(fingerprint_job(run.model, files.adapter, run.defaults, run.usual, has_ids_)) {
    if (files.earlier != batch::Earlier::resume) return;
    tally_ = output_.resume(left_, fingerprint_,
                            [&](int64_t results) { show("Checking the results", results); });
    progress_.clear();
  }

  void run() {
    if (tally_.results < input_.prompts()) {
      if (tally_.results > 0) print_log(fmt::format("Resuming after {}\n", count(tally_.results)));
      batch::TaskMaker maker(
          run_.model, run_.tokenizer,
          {run_.defaults, /*is_job=*/true, int64_t{fingerprint_.day} * batch::day_s});
      run_.lead(measure(maker), [&](const LoadedJob& job) { answer(job, maker); });
    }
    sum_up();
  }

 private:
  KvDemand measure(batch::TaskMaker& maker) {
    DemandTally tally(run_.model.spec.context, run_.limits);
    int64_t checked = tally_.results;
    for (PromptLines lines = left_; const std::optional<TextLine> line = lines.next();) {
      const batch::Task task = maker.task_for(*line);
      // One line's own max_tokens must not get the whole job refused.
      if (task.error.empty()) tally.add(task.request, run_.usual.max_tokens.value_or(1));
      show("Measuring the prompts", ++checked);
    }
    progress_.clear();
    return tally.demand();
  }

  void answer(const LoadedJob& job, batch::TaskMaker& maker) {
    treat_interrupts_as_termination();
    defer_termination();
    Speedometer speed;
    const Stopwatch since_start;
    // With those that wait for an earlier line.
    int64_t finished = 0;
    // Bad lines take no time, so they alone give no rate.
    bool has_reply = false;
    const int64_t earlier = tally_.results;
    batch::RunHooks hooks{.on_token = [&] { speed.count_token(); }};
    hooks.format = [&](batch::Task task, const Completion& completion) {
      ++finished;
      has_reply = has_reply || task.error.empty();
      // Where such a reply is cut follows the free memory, and so would differ from run to run.
      const int64_t length = std::ssize(completion.tokens);
      if (job.context < run_.model.spec.context && length > 0 &&
          length != task.request.max_tokens && completion.finish_reason == FinishReason::length) {
        task.error = "the reply outgrew the memory for its context; limit it with max_tokens";
      }
      if (!task.error.empty()) tally_.add_error(task.line, task.error);
      return job_result(task, completion, split_reply(run_.tokenizer, task, completion),
                        fingerprint_, has_ids_);
    };
    hooks.write = [&](std::string_view results, int64_t lines) {
      output_.append(results);
      tally_.results += lines;
    };
    hooks.goes_on = [&] {
      const double lines_per_s = static_cast<double>(finished) / since_start.seconds();
      show("Generating", earlier + finished, has_reply ? lines_per_s : 0);
      return !is_termination_requested();
    };
    try {
      run_lines(job.replier, run_.limits.sequences, left_, maker, hooks);
      output_.sync();
    } catch (const WriteError& error) {
      throw Failure(exit_failure, fmt::format("{}. Then go on with --resume", error.what()));
    }
    progress_.clear();
    print_log(speed.summary(job, /*is_batch=*/true));
  }

  void sum_up() const {
    if (tally_.results < input_.prompts()) {
      std::string way_on = "To go on, run it again with --resume";
      if (overwrites_) way_on += " in place of --overwrite";
      if (tally_.results == 0) way_on = name_ + " is as it was";
      throw Failure(exit_code_of_signal(termination_signal()),
                    fmt::format("stopped after {}. {}", count(tally_.results), way_on));
    }
    std::string summary = fmt::format("{} has {}", name_, count(tally_.results));
    if (tally_.errors > 0) {
      summary += fmt::format(R"(, and {} with an "error". The first is {}: {})", tally_.errors,
                             input_.name_of_line(tally_.error_line), tally_.error);
    }
    if (tally_.errors == tally_.results) throw InputError(summary);
    // The error may quote the line, which must not reach a terminal as it is.
    print_log(inert_text(summary) + '\n');
  }

  std::string count(int64_t lines) const {
    return fmt::format("{} of {} lines", lines, input_.prompts());
  }

  void show(std::string_view label, int64_t lines, double lines_per_s = 0) {
    std::string detail = count(lines);
    if (lines_per_s > 0) {
      if (tally_.errors > 0) detail += fmt::format(", {} failed", tally_.errors);
      detail +=
          fmt::format(", {:.{}f} lines/s, {} left", lines_per_s, lines_per_s < 10 ? 2 : 0,
                      batch_time_left(static_cast<double>(input_.prompts() - lines) / lines_per_s));
    }
    progress_.show(label, static_cast<double>(lines) / static_cast<double>(input_.prompts()),
                   detail);
  }

  const GenerateRun& run_;
  std::string name_;
  bool overwrites_;
  bool has_ids_;
  PromptFile input_;
  // Those that have no result yet.
  PromptLines left_;
  batch::OutputFile output_;
  batch::Fingerprint fingerprint_;
  batch::Tally tally_;
  ProgressLine progress_;
};

}  // namespace

void run_batch_job(const GenerateRun& run, const BatchJobFiles& files) {
  BatchJob(run, files).run();
}

}  // namespace shardlm
