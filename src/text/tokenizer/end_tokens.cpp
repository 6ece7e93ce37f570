#include "text/tokenizer/end_tokens.h"

#include <algorithm>
#include <array>
#include <span>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "formats/files/characters.h"
#include "text/chat/template_dialect.h"
#include "text/reply/reply_form.h"
#include "text/tokenizer/settings.h"

namespace shardlm {
namespace {

// Less is punctuation, which a reply may well contain.
constexpr size_t least_end_of_turn_bytes = 3;

// What a template writes after a reply's text.
struct TextAfterReply {
  std::string at_end;
  // Up to the text of the user's next message.
  std::string before_question;
  bool is_harmony = false;
  bool is_gemma4 = false;
};

std::optional<TextAfterReply> find_text_after_reply(const TextFiles& files) {
  const std::string reply(template_tracer);
  const std::string question(reply.rbegin(), reply.rend());
  const std::array sample{ChatMessage{"user", "Hello"}, ChatMessage{"assistant", reply},
                          ChatMessage{"user", question}};
  const std::span<const ChatMessage> messages = sample;
  std::string shorter;
  std::string longer;
  bool is_harmony = false;
  bool is_gemma4 = false;
  try {
    const ChatTemplate chat_template = files.open_template();
    is_harmony = writes_harmony(chat_template);
    is_gemma4 = writes_gemma4(chat_template);
    shorter = chat_template.render(messages.first(2), /*add_generation_prompt=*/false);
    longer = chat_template.render(messages, /*add_generation_prompt=*/false);
  } catch (const InputError&) {
    // A plain prompt needs no template, and a chat meets this error again.
    return std::nullopt;
  }
  const size_t in_shorter = shorter.rfind(reply);
  const size_t in_longer = longer.find(reply);
  const size_t sequel = longer.find(question, in_longer);
  if (in_shorter == std::string::npos || sequel == std::string::npos) return std::nullopt;
  return TextAfterReply{shorter.substr(in_shorter + reply.size()),
                        longer.substr(0, sequel).substr(in_longer + reply.size()), is_harmony,
                        is_gemma4};
}

bool is_eos(int32_t id, const ReplyDefaults& defaults) {
  return std::ranges::count(defaults.eos_ids, id) > 0;
}

void add_eos(int32_t id, ReplyDefaults& defaults) {
  if (!is_eos(id, defaults)) defaults.eos_ids.push_back(id);
}

// A turn's end is what follows every reply, the last or not. Where nothing does, a model ends its
// turn with what starts the user's.
void add_end_of_turn(const TextAfterReply& after, const Tokenizer& tokenizer,
                     ReplyDefaults& defaults) {
  const std::string_view closing = trim(after.at_end);
  const std::string_view following = trim(after.before_question);
  const std::vector<int32_t> closing_ids = tokenizer.encode(closing, false);
  std::vector<int32_t> ids = tokenizer.encode(following, false);
  if (closing.empty()) {
    ids.resize(std::min<size_t>(ids.size(), 1));
  } else {
    ids.erase(std::ranges::mismatch(ids, closing_ids).in1, ids.end());
  }
  if (std::ranges::any_of(ids, [&](int32_t id) { return is_eos(id, defaults); })) return;

  const auto special =
      std::ranges::find_if(ids, [&](int32_t id) { return tokenizer.is_hidden(id); });
  if (special != ids.end()) {
    add_eos(*special, defaults);
    return;
  }
  // The line end before "User:" tells a turn from a word.
  const std::string_view text = closing.empty() ? trim_end(after.before_question) : closing;
  if (text.size() >= least_end_of_turn_bytes && following.starts_with(closing)) {
    defaults.end_of_turn = text;
  }
}

// <|end|> closes a thought as well as an earlier turn, and older configs lack the end of a call.
void set_harmony_ends(const Tokenizer& tokenizer, ReplyDefaults& defaults) {
  for (const std::string_view text : {harmony_end, {"<|return|>"}, {"<|call|>"}}) {
    const std::vector<int32_t> ids = tokenizer.encode(text, false);
    if (ids.size() != 1) continue;
    if (text == harmony_end) {
      std::erase(defaults.eos_ids, ids.front());
    } else {
      add_eos(ids.front(), defaults);
    }
  }
}

}  // namespace

std::optional<int32_t> find_tokenizer_eos(const std::filesystem::path& folder,
                                          const Tokenizer& tokenizer) {
  const TokenizerSettings settings(folder);
  const auto eos = settings.named_tokens.find("eos_token");
  if (eos == settings.named_tokens.end()) return std::nullopt;
  const std::vector<int32_t> ids = tokenizer.encode(eos->at("content").get<std::string>(), false);
  return ids.size() == 1 ? std::optional(ids.front()) : std::nullopt;
}

ReplyDefaults read_reply_defaults(const TextFiles& files,
                                  const std::optional<Tokenizer>& tokenizer) {
  ReplyDefaults defaults{read_generation_config(files.generation_folder)};
  if (files.generation_folder != files.model_folder) {
    for (const int32_t id : read_generation_config(files.model_folder).eos_ids) {
      add_eos(id, defaults);
    }
  }
  if (!tokenizer) return defaults;
  if (const auto eos = find_tokenizer_eos(files.settings_folder, *tokenizer)) {
    add_eos(*eos, defaults);
  }
  const auto after = find_text_after_reply(files);
  if (after && after->is_harmony) {
    set_harmony_ends(*tokenizer, defaults);
  } else if (after) {
    add_end_of_turn(*after, *tokenizer, defaults);
  }
  if (after && after->is_gemma4) {
    // Otherwise the model would go on, and make its calls' results up.
    const std::vector<int32_t> ids = tokenizer->encode(gemma_results_begin, false);
    if (ids.size() == 1) add_eos(ids.front(), defaults);
  }
  return defaults;
}

}  // namespace shardlm
