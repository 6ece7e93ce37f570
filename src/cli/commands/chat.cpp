// shardlm chat: a conversation in the terminal.
#include <fmt/format.h>
#include <algorithm>

#include "cli/chat/session.h"
#include "cli/commands.h"
#include "cli/commands/reply_command.h"
#include "launch/output.h"
#include "launch/terminal.h"

namespace shardlm {
namespace {

// A conversation is refused for lack of memory only if it could not even be this long.
constexpr int64_t least_conversation_tokens = 1024;

class ChatCommand final : public ReplyCommand {
 public:
  Usage usage() const override {
    return {"chat", "Talk with a model in the terminal", "shardlm chat --ranks 2"};
  }

  void add_flags(Flags& flags) override {
    add_model_flags(flags, model_settings);
    add_context_flag(flags);
    add_draft_flag(flags, model_settings);
    flags.add_text({"--system", "TEXT", "A system message to start with"}, system_);
    add_reply_flags(flags, reply_settings);
    job.add_to(flags);
    job.cut.add_stages_to(flags);
  }

  void run(Launcher& launcher) override {
    // Already now, so that a paste is not split if it comes while the model loads.
    if (is_chat_interactive()) hold_terminal();
    ReplyCommand::run(launcher);
  }

 private:
  void lead(const Rank& rank, const OpenedModel& model) const override {
    const Tokenizer tokenizer = model.text.open_tokenizer();
    // A missing template, and settings that have no effect, are told of before the model loads.
    model.text.open_template();
    reply_settings.defaults_for(model.text, tokenizer, rank.console);
    const KvDemand demand{.least_tokens = std::min(least_conversation_tokens, model.spec.context),
                          .most_pages = divide_up(model.spec.context, page_tokens),
                          .most_sequences = 1,
                          .saved_prefixes = conversation_prefixes};

    const auto talk = [&](Generator& generator, int64_t context) {
      const Responder responder(model, tokenizer, generator, context, reply_settings);
      LineReader reader;
      if (reader.is_interactive()) {
        print_log(fmt::format("{} ({})\n/help lists the commands; Ctrl-D leaves.\n\n", model.name,
                              model.describe_job(rank)));
      }
      run_chat_session(reader, responder, system_);
    };
    lead_generation(rank, model, demand, tokenizer, talk);
  }

  std::optional<std::string> system_;
};

}  // namespace

std::unique_ptr<Command> chat_command() {
  return std::make_unique<ChatCommand>();
}

}  // namespace shardlm
