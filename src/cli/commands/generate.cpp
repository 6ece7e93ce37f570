// shardlm generate: continues one prompt as a stream, or a file of them as a batch.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <span>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/commands/reply_command.h"
#include "cli/generate/batch_job.h"
#include "cli/generate/printed_replies.h"
#include "launch/failure.h"
#include "launch/signals.h"
#include "remote/model_files.h"
#include "remote/relay.h"
#include "remote/remote_runner.h"
#include "serve/local_runner.h"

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

// Collective: returns rank 0's answer. A batch job that is finished loads no model.
bool has_work(const Rank& rank, bool has_any = false) {
  rank.communicator.broadcast_when_ready(std::as_writable_bytes(std::span(&has_any, 1)), 0);
  return has_any;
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
    job.add_min_ranks_to(flags);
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
    if (recovers(launcher)) return lead_from_supervisor(launcher);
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
  // The prompts are read here and the replies written here, so that no lost rank takes them along.
  void lead_from_supervisor(Launcher& launcher) {
    const bool on_host = job.device == DeviceKind::cpu;
    const OpenedModel model = limited(model_settings.open(console(), on_host));
    const auto lead = [&](const KvDemand& demand, const GenerateRun::Work& work) {
      launcher.run_job(*this, remote::encode(demand), [&](LeaderLink& leader) {
        remote::RemoteRunner runner(leader,
                                    output_ ? remote::Work::batch_job : remote::Work::printed,
                                    remote::watch_files(model_settings, model));
        work({runner, runner.info().context, [&] { return runner.describe_job(); }});
        runner.finish();
      });
    };
    generate({console(),
              model,
              open_tokenizer(model, console()),
              {reply_settings, chat_},
              json_,
              model.step_limits(on_host),
              lead});
  }

  void lead(const Rank& rank, const OpenedModel& model) const override {
    if (link != nullptr) return relay(rank, model);
    const std::optional<Tokenizer> tokenizer = open_tokenizer(model, rank.console);
    bool has_led = false;
    const auto lead = [&](const KvDemand& demand, const GenerateRun::Work& work) {
      has_led = has_work(rank, true);
      lead_generation(rank, model, demand, tokenizer, [&](Generator& generator, int64_t context) {
        work({generator, context, [&] { return model.describe_job(rank); }});
      });
    };
    generate({rank.console,
              model,
              tokenizer,
              {reply_settings, chat_},
              json_,
              model.step_limits(rank.device.is_host()),
              lead});
    if (!has_led) has_work(rank, false);
  }

  void relay(const Rank& rank, const OpenedModel& model) const {
    defer_termination();
    remote::check_same_files(*link, model_settings, model);
    // The supervisor has given its notes.
    const std::optional<Tokenizer> tokenizer = open_tokenizer(model, Console());
    std::vector<ServedModel> served;
    if (tokenizer) served.push_back({model.name, model.text, *tokenizer});
    has_work(rank, true);
    lead_generation(rank, model, remote::decode<KvDemand>(rank.note), tokenizer,
                    [&](Generator& generator, int64_t) {
                      serve::LocalRunner runner(generator, {});
                      remote::relay_requests(*link, rank, runner, served, model.describe_job(rank));
                    });
  }

  void generate(const GenerateRun& run) const {
    if (output_) {
      const batch::Earlier unless_resumed =
          overwrite_ ? batch::Earlier::overwrite : batch::Earlier::refuse;
      run_batch_job(run, {*input_, *output_, resume_ ? batch::Earlier::resume : unless_resumed,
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
    // Whoever leads says when to stop.
    if (output_) treat_interrupts_as_termination();
    if (output_ || link != nullptr) defer_termination();
    if (has_work(rank)) follow_generation(rank, model);
  }

  std::optional<Tokenizer> open_tokenizer(const OpenedModel& model, const Console& notes) const {
    if (reply_settings.has_stop_strings(model.text)) return model.text.open_tokenizer();
    if (!has_tokenizer(model.text.tokenizer_folder)) return std::nullopt;
    try {
      return model.text.open_tokenizer();
    } catch (const InputError& error) {
      if (ids_.empty()) throw;
      notes.note("the reply will have no text: {}", error.what());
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
