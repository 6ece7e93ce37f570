#include "text/grammar/grammar.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "base/error.h"
#include "formats/bridge_call.h"
#include "text/grammar/reply_grammar.h"
#include "text/reply/reply_text.h"

namespace shardlm {
namespace {

constexpr std::string_view error_start = "the JSON schema ";
constexpr int64_t word_bits = 32;
// llguidance's index cannot hold tokens of any length. Shorter ones spell the same text.
constexpr size_t max_token_bytes = 256;

uint32_t bit_of(int64_t id) {
  return 1U << static_cast<uint32_t>(id % word_bits);
}

// llguidance's message, without its places in a grammar that the user never saw, and its advice
// about settings that the user cannot reach.
std::string cause_in(std::string_view message) {
  constexpr std::string_view compiling = "failed to compile JSON schema: ";
  const size_t found = message.find(compiling);
  if (found != std::string_view::npos) message.remove_prefix(found + compiling.size());
  if (message.starts_with("oneOf constraints")) return "the options of a oneOf overlap; use anyOf";
  if (message.starts_with("regex parse error")) return "a pattern is not a supported expression";
  if (message.starts_with("NoExtension")) return "no text fits it";
  return std::string(message.substr(0, std::min(message.find('\n'), message.find("; consider"))));
}

void check(BridgeResult result, std::string_view failure) {
  try {
    take_output(result, "", "");
  } catch (const InputError& error) {
    std::string_view message = error.what();
    message.remove_prefix(std::min(message.find_first_not_of(": "), message.size()));
    throw InputError("{}{}: {}", error_start, failure, cause_in(message));
  }
}

}  // namespace

bool is_schema_error(std::string_view message) {
  return message.starts_with(error_start);
}

void GrammarMatcher::Free::operator()(BridgeMatcher* matcher) const {
  bridge_matcher_free(matcher);
}

GrammarMatcher::GrammarMatcher(BridgeMatcher* matcher, int64_t vocab_size,
                               std::vector<int32_t> eos_ids, std::vector<int32_t> silent_ids)
    : handle_(matcher),
      vocab_size_(vocab_size),
      eos_ids_(std::move(eos_ids)),
      silent_ids_(std::move(silent_ids)) {}

GrammarMatcher::GrammarMatcher(const GrammarMatcher& other)
    : vocab_size_(other.vocab_size_),
      eos_ids_(other.eos_ids_),
      silent_ids_(other.silent_ids_),
      ended_(other.ended_) {
  BridgeMatcher* copy = nullptr;
  check(bridge_matcher_copy(other.handle_.get(), &copy), "cannot be copied");
  handle_.reset(copy);
}

GrammarMatcher& GrammarMatcher::operator=(const GrammarMatcher& other) {
  if (this != &other) *this = GrammarMatcher(other);
  return *this;
}

std::span<const uint32_t> GrammarMatcher::allowed_tokens() {
  // To the bridge, the end of the text is one more id, after the vocabulary.
  mask_.assign((vocab_size_ / word_bits) + 1, 0);
  if (!ended_) {
    check(bridge_matcher_mask(handle_.get(), mask_.data(), mask_.size()),
          "cannot be enforced at this point of the reply");
  }
  if (ended_ || (mask_.back() & bit_of(vocab_size_)) != 0) {
    mask_.back() &= ~bit_of(vocab_size_);
    for (const auto* ids : {&eos_ids_, &silent_ids_}) {
      for (const int32_t id : *ids)
        mask_[id / word_bits] |= bit_of(id);
    }
  }
  return std::span(mask_).first((vocab_size_ + word_bits - 1) / word_bits);
}

void GrammarMatcher::accept(int32_t id) {
  if (std::ranges::binary_search(silent_ids_, id)) return;
  if (std::ranges::find(eos_ids_, id) != eos_ids_.end()) {
    ended_ = true;
    return;
  }
  check(bridge_matcher_accept(handle_.get(), static_cast<uint32_t>(id)),
        "cannot be enforced at this point of the reply");
}

bool GrammarMatcher::allows(int32_t id) {
  return !ended_ && id < vocab_size_ && !std::ranges::binary_search(silent_ids_, id) &&
         bridge_matcher_allows(handle_.get(), static_cast<uint32_t>(id));
}

std::optional<GrammarMatcher::Forced> GrammarMatcher::forced_token() {
  uint32_t first = 0;
  const size_t count = complete() ? 0 : bridge_matcher_forced(handle_.get(), &first);
  if (count == 0) return std::nullopt;
  return Forced{static_cast<int32_t>(first), count == 1};
}

bool GrammarMatcher::complete() const {
  return ended_ || bridge_matcher_complete(handle_.get());
}

struct GrammarCompiler::Vocabulary {
  Tokenizer tokenizer;
  int64_t size;
  std::vector<int32_t> eos_ids;
  // The special tokens that are no markers, such as Llama's <|python_tag|>, and the EOS ids.
  std::vector<int32_t> silent_ids;
  // The token that is each byte alone, if there is one.
  std::array<std::optional<int32_t>, 256> byte_ids;
  std::mutex indexing;
  std::shared_ptr<BridgeGrammarCompiler> compiler;

  const BridgeGrammarCompiler* indexed() {
    const std::scoped_lock lock(indexing);
    if (compiler) return compiler.get();

    std::vector<std::string> tokens(size);
    silent_ids.clear();
    const bool is_harmony =
        std::ranges::count(tokenizer.added_tokens(), harmony_channel, &AddedToken::content) > 0;
    for (int32_t id = 0; id < size; ++id) {
      tokens[id] = tokenizer.is_hidden(id) ? hidden_marker(tokenizer, id, is_harmony)
                                           : tokenizer.token_bytes(id, /*starts_text=*/false);
      if (std::ranges::count(eos_ids, id) > 0) tokens[id].clear();
      if (tokens[id].empty()) silent_ids.push_back(id);
      if (tokens[id].size() == 1) byte_ids[static_cast<unsigned char>(tokens[id].front())] = id;
      if (tokens[id].size() > max_token_bytes) tokens[id].clear();
    }
    std::vector<BridgeText> texts(tokens.size());
    std::ranges::transform(tokens, texts.begin(), bridge_text);

    BridgeGrammarCompiler* made = nullptr;
    check(bridge_grammar_compiler_new(texts.data(), texts.size(), &made),
          "cannot be enforced with this tokenizer");
    compiler.reset(made, bridge_grammar_compiler_free);
    return made;
  }
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, int64_t vocab_size,
                                 std::span<const int32_t> eos_ids)
    : vocabulary_(std::make_shared<Vocabulary>(std::move(tokenizer), vocab_size)) {
  std::ranges::copy_if(eos_ids, std::back_inserter(vocabulary_->eos_ids),
                       [&](int32_t id) { return id >= 0 && id < vocab_size; });
}

std::optional<GrammarMatcher> GrammarCompiler::compile(const ReplyForm& form) const {
  if (!form.needs_grammar()) return std::nullopt;
  GrammarMatcher matcher = compile_whole(form);
  for (const char byte : form.lead_in()) {
    const std::optional<int32_t> id = vocabulary_->byte_ids[static_cast<unsigned char>(byte)];
    if (!id || !matcher.allows(*id)) {
      throw InputError(
          "the message to continue is not the start of a reply that fits the schema or the tools");
    }
    matcher.accept(*id);
  }
  return matcher;
}

GrammarMatcher GrammarCompiler::compile_whole(const ReplyForm& form) const {
  check_schema_bytes(form);
  const BridgeGrammarCompiler* compiler = vocabulary_->indexed();
  const auto matcher_of = [&](const std::string& grammar) {
    BridgeMatcher* matcher = nullptr;
    check(bridge_matcher_new(compiler, bridge_text(grammar), &matcher), "cannot be enforced");
    return GrammarMatcher(matcher, vocabulary_->size, vocabulary_->eos_ids,
                          form.is_free_text() ? vocabulary_->silent_ids : std::vector<int32_t>());
  };
  std::map<std::string, bool> probed;
  const GrammarProbe probe = [&](const std::string& grammar) {
    const auto [entry, is_new] = probed.try_emplace(grammar, true);
    try {
      if (is_new) matcher_of(grammar);
    } catch (const InputError&) {
      entry->second = false;
    }
    return entry->second;
  };

  // Most schemas compile as they are, so their parts are tried one by one only if that fails.
  std::vector<GrammarPlan> plans{{}, {.probe = probe}};
  if (!std::ranges::all_of(form.tools, &Tool::strict)) {
    plans.push_back({.probe = probe, .holds_lenient_tools = false});
  }
  for (size_t index = 0; index + 1 < plans.size(); ++index) {
    try {
      return matcher_of(reply_grammar(form, plans[index]));
    } catch (const InputError&) {
      continue;
    }
  }
  return matcher_of(reply_grammar(form, plans.back()));
}

}  // namespace shardlm
