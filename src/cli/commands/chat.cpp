// shardlm chat: a conversation in the terminal.
#include <fmt/format.h>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/commands/reply_command.h"
#include "cli/line_reader.h"
#include "launch/output.h"
#include "text/chat/chat_writer.h"

namespace shardlm {
namespace {

// A conversation is refused for lack of memory only if it could not even be this long.
constexpr int64_t least_conversation_tokens = 1024;
// Old turns are forgotten to keep this much room for a reply, or a quarter of a short context.
constexpr int64_t reply_room_tokens = 1024;

constexpr std::string_view help = "/reset starts over; /exit or Ctrl-D leaves.\n";

bool ends_chat(const std::optional<std::string>& line) {
  return !line || line == "/exit" || line == "/quit";
}

bool is_blank(std::string_view line) {
  return line.find_first_not_of(" \t") == std::string_view::npos;
}

class Conversation {
 public:
  Conversation(const OpenedModel& model, const std::optional<std::string>& system)
      : tokenizer_(model.text.open_tokenizer()), writer_(tokenizer_, model.text.open_template()) {
    if (system) messages_.push_back({"system", *system});
    lasting_messages_ = std::ssize(messages_);
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }

  void reset() { messages_.resize(lasting_messages_); }

  // Adds the user's message and returns the prompt for the reply. If it throws, nothing changed.
  std::vector<int32_t> ask(const std::string& message, int64_t vocabulary, int64_t context) {
    const int64_t most_tokens = context - std::min(reply_room_tokens, context / 4);
    std::vector<ChatMessage> messages = messages_;
    messages.push_back({"user", message});
    std::vector<int32_t> prompt = encode(messages, context);
    while (std::ssize(prompt) > most_tokens && std::ssize(messages) > lasting_messages_ + 1) {
      const auto oldest_turn = messages.begin() + lasting_messages_;
      messages.erase(oldest_turn, oldest_turn + 2);
      prompt = encode(messages, context);
    }
    check_prompt(prompt, vocabulary, context);
    if (messages.size() <= messages_.size()) {
      print_log("note: the context is full, so the oldest turns are forgotten\n");
    }
    messages_ = std::move(messages);
    return prompt;
  }

  void add_reply(std::string text) { messages_.push_back({"assistant", std::move(text)}); }

 private:
  std::vector<int32_t> encode(std::span<const ChatMessage> messages, int64_t context) const {
    // What is kept fits the context, so twice that means that the new message alone does not.
    return encode_prompt(tokenizer_, writer_.write(messages), false, 2 * context);
  }

  Tokenizer tokenizer_;
  ChatWriter writer_;
  std::vector<ChatMessage> messages_;
  int64_t lasting_messages_ = 0;
};

class ChatCommand final : public ReplyCommand {
 public:
  Usage usage() const override {
    return {"chat", "Talk with a model in the terminal", "shardlm chat --ranks 2"};
  }

  void add_flags(Flags& flags) override {
    add_model_flags(flags, model_settings);
    flags.add_text({"--system", "TEXT", "A system message to start with"}, system_);
    add_reply_flags(flags, reply_settings);
    job.add_to(flags);
    job.cut.add_stages_to(flags);
  }

 private:
  void lead(const Rank& rank, const OpenedModel& model) const override {
    Conversation conversation(model, system_);
    Request request =
        reply_settings.defaults_for(model.text, conversation.tokenizer(), rank.console);
    const KvDemand demand{.least_tokens = std::min(least_conversation_tokens, model.spec.context),
                          .most_pages = divide_up(model.spec.context, page_tokens),
                          .most_sequences = 1,
                          .saved_prefixes = conversation_prefixes};

    const auto talk = [&](Generator& generator, int64_t context) {
      LineReader reader;
      if (reader.is_interactive()) {
        print_log(fmt::format("{} ({})\n{}\n", model.name, model.describe_job(rank), help));
      }
      for (auto line = reader.read_line(); !ends_chat(line); line = reader.read_line()) {
        if (line == "/reset") conversation.reset();
        if (line == "/help") print_log(help);
        if (line == "/reset" || line == "/help" || is_blank(*line)) continue;
        try {
          request.prompt = conversation.ask(*line, model.spec.vocabulary, context);
        } catch (const InputError& error) {
          // A person can try again, and keeps the conversation.
          if (!reader.is_interactive()) throw;
          print_log(fmt::format("not sent: {}\n", error.what()));
          continue;
        }
        request.sampling.seed = reply_settings.next_seed();
        conversation.add_reply(stream_reply(generator, request));
        if (reader.is_interactive()) print_log("\n");
      }
    };
    lead_generation(rank, model, demand, conversation.tokenizer(), talk);
  }

  static std::string stream_reply(Generator& generator, const Request& request) {
    std::string reply;
    generator.generate(
        {&request, 1},
        {.on_token = [](size_t, const ScoredToken&, std::string_view text) { print_output(text); },
         .on_finish = [&](size_t, const Completion& completion) { reply = completion.text; }});
    print_output("\n");
    return reply;
  }

  std::optional<std::string> system_;
};

}  // namespace

std::unique_ptr<Command> chat_command() {
  return std::make_unique<ChatCommand>();
}

}  // namespace shardlm
