// shardlm generate: continues one prompt as a stream, or a file of them as a batch.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/commands/reply_command.h"
#include "cli/generate/batch_job.h"
#include "cli/generate/printed_replies.h"
#include "launch/failure.h"
#include "launch/signals.h"

namespace shardlm {
namespace {

constexpr int64_t max_input_bytes = 256 * mebibyte;

// What an editor or `echo` adds is not part of the prompt: a byte order mark, the carriage returns
// of CRLF, and the last line's ending.
std::string read_standard_input() {
  if (isatty(STDIN_FILENO) != 0) {
    throw InputError("no prompt: give --prompt, --prompt-ids or --input, or pipe text in");
  }
  std::string text;
  for (int next = getchar_unlocked(); next != EOF; next = getchar_unlocked()) {
    if (next == '\n' && text.ends_with('\r')) text.pop_back();
    text.push_back(static_cast<char>(next));
    if (std::ssize(text) > max_input_bytes) {
      throw InputError("standard input is longer than {} MiB, which no context holds",
                       max_input_bytes / mebibyte);
    }
  }
  if (ferror(stdin) != 0) throw InputError("standard input cannot be read");
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class GenerateCommand final : public ReplyCommand {
 public:
  Usage usage() const override {
    return {"generate", "Continue a prompt, or a batch of them",
            "shardlm generate --ranks 2 --chat --prompt 'Why is the sky blue?'"};
  }

  void add_flags(Flags& flags) override {
    add_model_flags(flags, model_settings);
    add_context_flag(flags);
    add_draft_flag(flags, model_settings);
    flags.add_text({"--prompt", "TEXT", "The text to continue (default: standard input)"}, text_);
    flags.add_numbers({"--prompt-ids", "1,2,3", "The prompt as token ids; needs no tokenizer"},
                      ids_, {0, 2147483647});
    flags.add({"--input", "FILE", "JSON Lines of prompt, prompt_ids or messages, as a batch"},
              path_setter(input_));
    flags.add({"--output", "FILE", "Write the batch's results there, and go on past a bad line"},
              path_setter(output_));
    flags.add_switch("--resume", "Go on after the results that --output has", resume_);
    flags.add_switch("--overwrite", "Replace the results that --output has", overwrite_);
    flags.add_switch("--chat", "Send text as a user's message, through the chat template", chat_);
    add_reply_flags(flags, reply_settings);
    job.add_to(flags);
    job.cut.add_stages_to(flags);
    job.add_profile_to(flags);
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override {
    if (std::ranges::count(std::array{text_.has_value(), !ids_.empty(), input_.has_value()}, true) >
        1) {
      throw InputError("give only one of --prompt, --prompt-ids and --input");
    }
    if (chat_ && !ids_.empty()) throw InputError("--chat applies to text, not to --prompt-ids");
    if (output_ && !input_) throw InputError("--output is for a batch; give --input too");
    if (resume_ && overwrite_) throw InputError("give only one of --resume and --overwrite");
    if (!output_ && (resume_ || overwrite_)) {
      throw InputError("{} needs --output", resume_ ? "--resume" : "--overwrite");
    }
    if (output_) treat_interrupts_as_termination();
    try {
      ReplyCommand::run(launcher);
    } catch (const Failure& failure) {
      // A supervisor passes any signal on as SIGTERM, so only it knows which it was.
      if (!is_termination_requested() || failure.exit_code() != exit_code_of_signal(SIGTERM)) throw;
      throw Failure(exit_code_of_signal(termination_signal()), failure.what());
    }
  }

  bool saves_on_sigterm() const override { return output_.has_value(); }

 private:
  void lead(const Rank& rank, const OpenedModel& model) const override {
    const GenerateRun run{rank, model, open_tokenizer(model), {reply_settings, chat_}, json_};
    if (output_) {
      const batch::Earlier unless_resumed =
          overwrite_ ? batch::Earlier::overwrite : batch::Earlier::refuse;
      lead_batch_job(run, {*input_, *output_, resume_ ? batch::Earlier::resume : unless_resumed,
                           model_settings.adapter});
    } else if (input_) {
      print_replies(run, *input_);
    } else if (!ids_.empty()) {
      print_reply(run, ids_);
    } else {
      print_reply(run, text_ ? *text_ : read_standard_input());
    }
  }

  void follow(const Rank& rank, const OpenedModel& model) const override {
    output_ ? follow_batch_job(rank, model) : follow_generation(rank, model);
  }

  std::optional<Tokenizer> open_tokenizer(const OpenedModel& model) const {
    if (reply_settings.has_stop_strings(model.text)) return model.text.open_tokenizer();
    if (!has_tokenizer(model.text.tokenizer_folder)) return std::nullopt;
    try {
      return model.text.open_tokenizer();
    } catch (const InputError& error) {
      if (ids_.empty()) throw;
      console().note("the reply will have no text: {}", error.what());
      return std::nullopt;
    }
  }

  std::optional<std::string> text_;
  std::vector<int32_t> ids_;
  std::optional<std::filesystem::path> input_;
  std::optional<std::filesystem::path> output_;
  bool resume_ = false;
  bool overwrite_ = false;
  bool chat_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> generate_command() {
  return std::make_unique<GenerateCommand>();
}

}  // namespace shardlm
