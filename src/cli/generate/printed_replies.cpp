#include "cli/generate/printed_replies.h"

#include <unistd.h>

#include <fmt/ranges.h>
#include <span>
#include <utility>

#include "cli/console.h"
#include "cli/progress_line.h"
#include "cli/thought_tags.h"
#include "launch/output.h"
#include "serve/batch/result.h"
#include "serve/batch/run.h"

namespace shardlm {
namespace {

// A reply's text as it is printed.
class ShownReply {
 public:
  ShownReply(const Tokenizer& tokenizer, const batch::Task& task) : reader_(tokenizer, task) {}

  std::string push(std::string_view text) { return show(reader_.push(text)); }
  std::string finish(const Completion& completion) { return show(reader_.finish(completion)); }

 private:
  std::string show(const std::vector<chat::Event>& events) {
    std::string text;
    for (const chat::Event& event : events)
      text += tags_.show(event);
    return text;
  }

  batch::ReplyReader reader_;
  ThoughtTags tags_;
};

// A model's words must not drive a terminal.
void print_reply_text(std::string_view text) {
  print_output(isatty(STDOUT_FILENO) != 0 ? inert_text(text) : std::string(text));
}

std::string whole_printed_reply(const GenerateRun& run, const batch::Task& task,
                                const Completion& completion) {
  if (run.json && task.keeps_thought_apart) {
    return printed_result(task, completion, split_reply(run.tokenizer, task, completion));
  }
  std::string text;
  if (run.tokenizer) {
    ShownReply reply(*run.tokenizer, task);
    text = reply.push(completion.text);
    text += reply.finish(completion);
  }
  if (run.json) return printed_result(task, completion, {.text = text});
  if (!run.tokenizer) return fmt::format("{}\n", fmt::join(completion.tokens, ","));
  // Replies have line breaks of their own, so each gets a heading.
  return fmt::format("==> {} <==\n{}\n", task.place, text);
}

void stream_task(const GenerateRun& run, const batch::Task& task) {
  DemandTally tally(run.model.spec.context, run.limits);
  tally.add(task.request);
  std::optional<ShownReply> stream;
  if (run.tokenizer && !run.json) stream.emplace(*run.tokenizer, task);
  run.lead(tally.demand(), [&](const LoadedJob& job) {
    Speedometer speed;
    ProgressLine progress;
    Listener listener;
    listener.on_progress = [&](size_t, PromptProgress read) {
      if (run.console.is_terminal) progress.show(read);
    };
    listener.on_token = [&](size_t, const ScoredToken&, std::string_view text) {
      speed.count_token();
      progress.clear();
      if (stream) print_reply_text(stream->push(text));
    };
    listener.on_finish = [&](size_t, const Completion& completion) {
      print_reply_text(stream ? stream->finish(completion) + '\n'
                              : whole_printed_reply(run, task, completion));
    };
    job.replier.start(task.request, listener, 0);
    while (!job.replier.is_idle()) {
      job.replier.step();
    }
    if (!run.json) print_log(speed.summary(job, /*is_batch=*/false));
  });
}

}  // namespace

void print_reply(const GenerateRun& run, chat::Prompt prompt) {
  batch::TaskMaker maker(run.model, run.tokenizer, {run.defaults});
  stream_task(run, maker.task_for(std::move(prompt)));
}

void print_replies(const GenerateRun& run, const std::filesystem::path& input) {
  const PromptFile file(input);
  batch::TaskMaker maker(run.model, run.tokenizer, {run.defaults});
  const auto refuse_if_bad = [&](const batch::Task& task) {
    if (task.error.empty()) return;
    throw InputError("{}: {}{}", file.name_of_line(task.line), task.error,
                     file.prompts() > 1 ? ". With --output, the other lines would go on" : "");
  };
  DemandTally tally(run.model.spec.context, run.limits);
  for (PromptLines lines = file.lines(); const std::optional<TextLine> line = lines.next();) {
    batch::Task task = maker.task_for(*line);
    maker.add_grammar(task);
    refuse_if_bad(task);
    if (file.prompts() == 1) return stream_task(run, task);
    tally.add(task.request);
  }
  run.lead(tally.demand(), [&](const LoadedJob& job) {
    Speedometer speed;
    run_lines(job.replier, run.limits.sequences, file.lines(), maker,
              {.format =
                   [&](const batch::Task& task, const Completion& completion) {
                     refuse_if_bad(task);
                     return whole_printed_reply(run, task, completion);
                   },
               .write = [](std::string_view results, int64_t) { print_reply_text(results); },
               .on_token = [&] { speed.count_token(); },
               .goes_on = [] { return true; }});
    if (!run.json) print_log(speed.summary(job, /*is_batch=*/true));
  });
}

}  // namespace shardlm
