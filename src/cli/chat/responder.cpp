#include "cli/chat/responder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "cli/chat/reply_printer.h"
#include "cli/console.h"
#include "cli/progress_line.h"

namespace shardlm {
namespace {

// Old turns are forgotten to keep this much room for a reply, or a quarter of a short context.
constexpr int64_t reply_room_tokens = 1024;
// A model that is greedy by default would only say the same again.
constexpr float retry_temperature = 0.7F;

chat::Conversation seen_conversation(const Json& messages, size_t first_seen) {
  const auto seen = std::make_shared<Json>(Json::array());
  for (size_t index = 0; index < messages.size(); ++index) {
    const bool is_lasting = index == seen->size() && messages[index].at("role") == "system";
    if (is_lasting || index >= first_seen) seen->push_back(messages[index]);
  }
  // A pipe gets the reply as the model wrote it, and a stop string may end its thought.
  return {.inputs = {.messages = seen.get()}, .storage = seen, .splits_reply = false};
}

// Prints a reply, and makes a message of it.
class ReplyRecorder {
 public:
  explicit ReplyRecorder(const ReplyForm& form) {
    if (!form.hides_thought_markers()) parser_.emplace(form);
  }

  void add(const chat::Delta& delta) {
    for (const chat::Event& event : delta.events) {
      printer_.show_written(event);
      add_split(parser_ ? parser_->push(event.text)
                        : std::vector{ReplyPiece{event.kind, event.text}});
    }
    if (!delta.finish) return;
    finish_ = delta.finish;
    if (parser_) add_split(parser_->finish());
    printer_.end_line();
  }

  std::optional<chat::Finish> finish() const { return finish_; }

  Json message() const {
    Json message{{"role", "assistant"}, {"content", answer_}};
    if (!thought_.empty()) message["reasoning_content"] = thought_;
    // Learning an unfinished reply would teach the model to break off.
    if (finish_ == chat::Finish::length) message["weight"] = 0;
    return message;
  }

 private:
  void add_split(const std::vector<ReplyPiece>& pieces) {
    for (const ReplyPiece& piece : pieces) {
      printer_.show_split(piece);
      (piece.kind == ReplyPiece::Kind::reasoning ? thought_ : answer_) += piece.text;
    }
  }

  ReplyPrinter printer_;
  // Unless the service splits the reply.
  std::optional<ReplyParser> parser_;
  std::string thought_;
  std::string answer_;
  std::optional<chat::Finish> finish_;
};

}  // namespace

Responder::Responder(const OpenedModel& model, const Tokenizer& tokenizer, Generator& generator,
                     int64_t context, const ReplySettings& settings)
    : tokenizer_(tokenizer),
      generator_(generator),
      context_(context),
      settings_(settings),
      service_(model.text, tokenizer, model.spec.vocabulary, context) {}

void Responder::check(Json messages) const {
  if (messages.back().at("role") != "user")
    messages.push_back({{"role", "user"}, {"content", "?"}});
  service_.render(seen_conversation(messages, 0));
}

size_t Responder::first_that_fits(const Json& messages, size_t first_seen) const {
  const int64_t most_tokens = context_ - std::min(reply_room_tokens, context_ / 4);
  const auto is_too_long = [&](size_t first) {
    const ChatPrompt prompt = service_.render(seen_conversation(messages, first));
    return std::cmp_greater(tokenizer_.min_token_count(prompt.text), most_tokens) ||
           std::ssize(tokenizer_.encode(prompt.text, false, prompt.literal)) > most_tokens;
  };
  std::vector<size_t> turns;
  for (size_t index = first_seen; index < messages.size(); ++index) {
    if (messages[index].at("role") == "user") turns.push_back(index);
  }
  if (turns.size() < 2 || !is_too_long(first_seen)) return first_seen;
  return *std::partition_point(turns.begin(), turns.end() - 1, is_too_long);
}

chat::Job Responder::prepare(const Json& messages, size_t first_seen, int64_t attempt) const {
  chat::ReplyOptions options{settings_};
  if (attempt > 0) options.default_temperature = retry_temperature;
  chat::Job job = service_.prepare({seen_conversation(messages, first_seen), options});
  Request& request = job.requests.front();
  request.sampling.choice = attempt;
  // Some tokenizers make special tokens of a thought's tags.
  if (job.form->reasoning != Reasoning::none) request.markers = Markers::shown;
  return job;
}

std::optional<Json> Responder::reply(const Json& messages, size_t& first_seen, int64_t attempt,
                                     const std::function<bool()>& should_stop) const {
  const size_t fitting = first_that_fits(messages, first_seen);
  const chat::Job job = prepare(messages, fitting, attempt);
  if (std::exchange(first_seen, fitting) != fitting) {
    console().note("the context is full, so the oldest turns are forgotten");
  }
  ReplyRecorder recorder(*job.form);
  ProgressLine reading;
  Listener listener;
  listener.on_progress = [&](size_t /*request*/, PromptProgress progress) {
    reading.show(progress);
  };
  listener.on_token = [&](size_t choice, const ScoredToken& token, std::string_view text) {
    reading.clear();
    recorder.add(job.reply->add_token(choice, token, text));
  };
  listener.on_finish = [&](size_t choice, const Completion& completion) {
    recorder.add(job.reply->finish(choice, completion));
  };
  const RequestId id = generator_.start(job.requests.front(), listener, 0);
  while (!generator_.is_idle() && !should_stop()) {
    generator_.step();
  }

  const chat::Usage& usage = job.reply->usage();
  if (generator_.cancel(id)) {
    // Stages would wait for each other under a deadline, while a person takes their time.
    generator_.end_steps();
    if (usage.completion_tokens == 0) return std::nullopt;
    listener.on_finish(0, {.finish_reason = FinishReason::length});
  } else if (recorder.finish() == chat::Finish::length) {
    if (usage.prompt_tokens + usage.completion_tokens >= context_) {
      console().note("the reply was cut off, as the context of {} tokens is full", context_);
    } else {
      console().note("the reply was cut off at its limit of {} tokens, which --max-tokens sets",
                     usage.completion_tokens);
    }
  }
  return recorder.message();
}

}  // namespace shardlm
