#include "cli/prompt_flags.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/error.h"
#include "formats/data/prompt_file.h"
#include "infer/generator.h"
#include "text/chat/chat_writer.h"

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

class PromptEncoder {
 public:
  PromptEncoder(const OpenedModel& model, const std::optional<Tokenizer>& tokenizer, bool chat)
      : model_(model), tokenizer_(tokenizer), chat_(chat) {}

  // Were this const, it would tie with the next, as ids convert to Json.
  std::vector<int32_t> operator()(const std::vector<int32_t>& ids) { return ids; }

  std::vector<int32_t> operator()(const Json& messages) { return encode_messages(messages); }

  std::vector<int32_t> operator()(const std::string& text) {
    if (!chat_) return encode_prompt(tokenizer(), {.text = text}, true, model_.spec.context);
    const std::array messages{ChatMessage{"user", text}};
    return encode_messages(std::span<const ChatMessage>(messages));
  }

 private:
  const Tokenizer& tokenizer() {
    // For a model that has none, this throws the error that says so.
    if (!tokenizer_) tokenizer_ = model_.text.open_tokenizer();
    return *tokenizer_;
  }

  template <class Messages>
  std::vector<int32_t> encode_messages(const Messages& messages) {
    if (!writer_) {
      const ChatTemplate chat_template = model_.text.open_template();
      writer_.emplace(tokenizer(), chat_template);
    }
    return encode_prompt(tokenizer(), writer_->write(messages), false, model_.spec.context);
  }

  const OpenedModel& model_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatWriter> writer_;
  bool chat_;
};

}  // namespace

std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, const GuardedText& prompt,
                                   bool add_special_tokens, int64_t context) {
  if (const size_t least = tokenizer.min_token_count(prompt.text);
      std::cmp_greater(least, context)) {
    throw InputError(
        "the prompt has at least {} tokens, but the context of {} is too short for it; shorten the "
        "prompt",
        least, context);
  }
  return tokenizer.encode(prompt.text, add_special_tokens, prompt.literal);
}

void PromptFlags::add_to(Flags& flags) {
  flags.add_text({"--prompt", "TEXT", "The text to continue (default: standard input)"}, text);
  flags.add_numbers({"--prompt-ids", "1,2,3", "The prompt as token ids; needs no tokenizer"}, ids,
                    {0, 2147483647});
  flags.add_text({"--input", "FILE", "JSON Lines of prompt, prompt_ids or messages, as a batch"},
                 file);
  flags.add_switch("--chat", "Send text as a user's message, through the chat template", chat);
}

void PromptFlags::check() const {
  if (std::ranges::count(std::array{text.has_value(), !ids.empty(), file.has_value()}, true) > 1) {
    throw InputError("give only one of --prompt, --prompt-ids and --input");
  }
  if (chat && !ids.empty()) throw InputError("--chat applies to text, not to --prompt-ids");
}

std::vector<std::vector<int32_t>> PromptFlags::read(
    const OpenedModel& model, const std::optional<Tokenizer>& tokenizer) const {
  PromptEncoder encoder(model, tokenizer, chat);
  std::vector<std::vector<int32_t>> prompts;
  const auto take = [&](const FilePrompt& prompt) {
    prompts.push_back(std::visit(encoder, prompt));
    check_prompt(prompts.back(), model.spec.vocabulary, model.spec.context);
  };
  if (file) {
    read_prompt_file(*file == "-" ? "/dev/stdin" : *file, take);
  } else if (!ids.empty()) {
    take(ids);
  } else {
    take(text ? *text : read_standard_input());
  }
  return prompts;
}

}  // namespace shardlm
