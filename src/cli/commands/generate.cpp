// shardlm generate: continues one prompt as a stream, or a file of them as a batch.
#include <unistd.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "cli/commands.h"
#include "cli/commands/reply_command.h"
#include "cli/thought_tags.h"
#include "formats/json/json_file.h"
#include "launch/output.h"
#include "text/chat/template_dialect.h"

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

// Has the reply to a conversation split, if the markers of its thought would be lost otherwise.
void keep_thought_apart(const ChatTemplate& chat, const Tokenizer& tokenizer, Request& request) {
  ReplyForm form{.reasoning = Reasoning::possible,
                 .thought = find_thought_markers(chat).value_or(ThoughtMarkers{})};
  if (writes_harmony(chat)) form.call_syntax = CallSyntax::harmony;
  if (!form.hides_thought_markers()) return;
  if (!form.is_harmony()) form.reasoning = reasoning_after(tokenizer, request.prompt, form.thought);
  request.markers = Markers::shown;
  request.form = std::make_shared<const ReplyForm>(std::move(form));
}

// A reply's text as it is printed.
class ShownReply {
 public:
  explicit ShownReply(const Request& request) {
    if (request.form) parser_.emplace(*request.form);
  }

  std::string push(std::string_view text) {
    return parser_ ? show(parser_->push(text)) : std::string(text);
  }

  std::string finish() { return parser_ ? show(parser_->finish()) : ""; }

 private:
  std::string show(const std::vector<ReplyPiece>& pieces) {
    std::string text;
    for (const ReplyPiece& piece : pieces)
      text += tags_.show(piece);
    return text;
  }

  std::optional<ReplyParser> parser_;
  ThoughtTags tags_;
};

enum class Style { json, text, ids };

// Prints results in the order of the requests, each as soon as those before it are out.
class ResultPrinter {
 public:
  ResultPrinter(std::span<const Request> requests, Style style)
      : requests_(requests), style_(style) {
    if (style == Style::text && requests.size() == 1) stream_.emplace(requests.front());
  }

  void on_text(std::string_view text) {
    if (stream_) print_output(stream_->push(text));
  }

  void on_finish(size_t request, const Completion& completion) {
    waiting_[request] = (stream_ ? stream_->finish() : format(request, completion)) + '\n';
    while (const auto next = waiting_.extract(printed_)) {
      print_output(next.mapped());
      ++printed_;
    }
  }

 private:
  std::string format(size_t index, const Completion& completion) const {
    ShownReply reply(requests_[index]);
    std::string text = reply.push(completion.text);
    text += reply.finish();
    // Replies have line breaks of their own, so each gets a heading.
    if (style_ == Style::text) return fmt::format("==> {} <==\n{}", index + 1, text);
    if (style_ == Style::ids) {
      const std::string list = Json(completion.tokens).dump();
      return list.substr(1, list.size() - 2);
    }
    const bool stopped = completion.finish_reason == FinishReason::stop;
    return Json{{"prompt_ids", requests_[index].prompt},
                {"token_ids", completion.tokens},
                {"logprobs", completion.logprobs},
                {"text", text},
                {"finish_reason", stopped ? "stop" : "length"},
                {"drafted", completion.drafted},
                {"accepted", completion.accepted}}
        .dump();
  }

  std::span<const Request> requests_;
  Style style_;
  std::optional<ShownReply> stream_;
  std::map<size_t, std::string> waiting_;
  size_t printed_ = 0;
};

class Speedometer {
 public:
  void count_token() {
    last_token_s_ = std::chrono::duration<double>(Clock::now() - start_).count();
    if (tokens_++ == 0) first_token_s_ = last_token_s_;
  }

  std::string summary(size_t requests) const {
    const auto tokens = static_cast<double>(tokens_);
    if (requests > 1) {
      return fmt::format("{} tokens in {:.2f} s, {:.1f} tokens/s", tokens_, last_token_s_,
                         tokens / last_token_s_);
    }
    std::string first = fmt::format("first token in {:.0f} ms", 1000 * first_token_s_);
    if (tokens_ == 1) return first;
    return fmt::format("{}, then {} more at {:.1f} tokens/s", first, tokens_ - 1,
                       (tokens - 1) / (last_token_s_ - first_token_s_));
  }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
  int64_t tokens_ = 0;
  double first_token_s_ = 0;
  double last_token_s_ = 0;
};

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
    flags.add_text({"--input", "FILE", "JSON Lines of prompt, prompt_ids or messages, as a batch"},
                   file_);
    flags.add_switch("--chat", "Send text as a user's message, through the chat template", chat_);
    add_reply_flags(flags, reply_settings);
    job.add_to(flags);
    job.cut.add_stages_to(flags);
    job.add_profile_to(flags);
    add_json_flag(flags, json_);
  }

  void run(Launcher& launcher) override {
    if (std::ranges::count(std::array{text_.has_value(), !ids_.empty(), file_.has_value()}, true) >
        1) {
      throw InputError("give only one of --prompt, --prompt-ids and --input");
    }
    if (chat_ && !ids_.empty()) throw InputError("--chat applies to text, not to --prompt-ids");
    ReplyCommand::run(launcher);
  }

 private:
  void lead(const Rank& rank, const OpenedModel& model) const override {
    const std::optional<Tokenizer> tokenizer = open_tokenizer(model);
    const Request defaults = reply_settings.defaults_for(model.text, tokenizer, rank.console);
    std::vector<Request> requests;
    PromptEncoder encoder(model, tokenizer, chat_);
    std::optional<ChatTemplate> chat;
    const auto take = [&](const FilePrompt& prompt) {
      Request& request = requests.emplace_back(defaults);
      request.prompt = encoder.encode(prompt);
      request.sampling.seed = reply_settings.next_seed();
      const bool is_ids = std::holds_alternative<std::vector<int32_t>>(prompt);
      if (!tokenizer || is_ids || (std::holds_alternative<std::string>(prompt) && !chat_)) return;
      if (!chat) chat = model.text.open_template();
      keep_thought_apart(*chat, *tokenizer, request);
    };
    if (file_) {
      read_prompt_file(*file_ == "-" ? "/dev/stdin" : *file_, take);
    } else if (!ids_.empty()) {
      take(ids_);
    } else {
      take(text_ ? *text_ : read_standard_input());
    }

    const Style plain_style = tokenizer ? Style::text : Style::ids;
    ResultPrinter printer(requests, json_ ? Style::json : plain_style);
    const KvDemand demand =
        kv_demand(requests, model.spec.context, model.settings_for(rank).limits);
    lead_generation(rank, model, demand, tokenizer, [&](Generator& generator, int64_t /*context*/) {
      Speedometer speed;
      generator.generate(requests,
                         {.on_token =
                              [&](size_t, const ScoredToken&, std::string_view text) {
                                speed.count_token();
                                printer.on_text(text);
                              },
                          .on_finish = std::bind_front(&ResultPrinter::on_finish, &printer)});
      if (json_) return;
      print_log(
          fmt::format("[{}; {}]\n", speed.summary(requests.size()), model.describe_job(rank)));
    });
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
  std::optional<std::string> file_;
  bool chat_ = false;
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> generate_command() {
  return std::make_unique<GenerateCommand>();
}

}  // namespace shardlm
