// shardlm chat: a conversation in the terminal.
#include <fmt/format.h>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/commands/reply_command.h"
#include "cli/line_reader.h"
#include "cli/thought_tags.h"
#include "launch/output.h"
#include "serve/chat/service.h"

namespace shardlm {
namespace {

// A conversation is refused for lack of memory only if it could not even be this long.
constexpr int64_t least_conversation_tokens = 1024;
// Old turns are forgotten to keep this much room for a reply, or a quarter of a short context.
constexpr int64_t reply_room_tokens = 1024;

constexpr std::string_view chat_help = "/reset starts over; /exit or Ctrl-D leaves.\n";

bool ends_chat(const std::optional<std::string>& line) {
  return !line || line == "/exit" || line == "/quit";
}

bool is_blank(std::string_view line) {
  return line.find_first_not_of(" \t") == std::string_view::npos;
}

// A reply is shown, and kept, as the model wrote it.
chat::Conversation conversation_of(std::span<const ChatMessage> messages) {
  const auto json = std::make_shared<const Json>(messages_json(messages));
  return {.inputs = {.messages = json.get()}, .storage = json, .splits_reply = false};
}

class Conversation {
 public:
  Conversation(const OpenedModel& model, const Tokenizer& tokenizer, int64_t context,
               const std::optional<std::string>& system)
      : tokenizer_(tokenizer),
        vocabulary_(model.spec.vocabulary),
        context_(context),
        service_(model.text, tokenizer, vocabulary_, context) {
    if (system) messages_.push_back({"system", *system});
    lasting_messages_ = std::ssize(messages_);
  }

  void reset() { messages_.resize(lasting_messages_); }

  // Adds the user's message. If it throws, nothing changed.
  void ask(const std::string& message) {
    const int64_t most_tokens = context_ - std::min(reply_room_tokens, context_ / 4);
    std::vector<ChatMessage> messages = messages_;
    messages.push_back({"user", message});
    std::vector<int32_t> prompt = encode(messages);
    while (std::ssize(prompt) > most_tokens && std::ssize(messages) > lasting_messages_ + 1) {
      const auto oldest_turn = messages.begin() + lasting_messages_;
      messages.erase(oldest_turn, oldest_turn + 2);
      prompt = encode(messages);
    }
    check_prompt(prompt, vocabulary_, context_);
    if (messages.size() <= messages_.size()) {
      print_log("note: the context is full, so the oldest turns are forgotten\n");
    }
    messages_ = std::move(messages);
  }

  void print_reply(Generator& generator, const chat::ReplyOptions& options) {
    std::string reply;
    ThoughtTags tags;
    service_.run(generator, {conversation_of(messages_), options}, [&](const chat::Delta& delta) {
      for (const chat::Event& event : delta.events) {
        print_output(tags.show(event));
        if (event.kind != ReplyPiece::Kind::reasoning) reply += event.text;
      }
    });
    print_output("\n");
    messages_.push_back({"assistant", std::move(reply)});
  }

 private:
  std::vector<int32_t> encode(std::span<const ChatMessage> messages) const {
    ChatPrompt prompt = service_.render(conversation_of(messages));
    // What is kept fits the context, so twice that means that the new message alone does not.
    return encode_prompt(tokenizer_, {std::move(prompt.text), std::move(prompt.literal)}, false,
                         2 * context_);
  }

  Tokenizer tokenizer_;
  int64_t vocabulary_;
  int64_t context_;
  chat::Service service_;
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
    add_context_flag(flags);
    add_draft_flag(flags, model_settings);
    flags.add_text({"--system", "TEXT", "A system message to start with"}, system_);
    add_reply_flags(flags, reply_settings);
    job.add_to(flags);
    job.cut.add_stages_to(flags);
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
      Conversation conversation(model, tokenizer, context, system_);
      LineReader reader;
      if (reader.is_interactive()) {
        print_log(fmt::format("{} ({})\n{}\n", model.name, model.describe_job(rank), chat_help));
      }
      for (auto line = reader.read_line(); !ends_chat(line); line = reader.read_line()) {
        if (line == "/reset") conversation.reset();
        if (line == "/help") print_log(chat_help);
        if (line == "/reset" || line == "/help" || is_blank(*line)) continue;
        try {
          conversation.ask(*line);
        } catch (const InputError& error) {
          // A person can try again, and keeps the conversation.
          if (!reader.is_interactive()) throw;
          print_log(fmt::format("not sent: {}\n", error.what()));
          continue;
        }
        conversation.print_reply(generator, {reply_settings});
        if (reader.is_interactive()) print_log("\n");
      }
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
