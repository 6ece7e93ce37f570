// A template may trim, quote, move or repeat its strings, so where they end up is found by trial.
// One byte of each spelling is changed in two ways, and the two renderings differ at just those
// bytes. The template sees no spelling to act on, and the text keeps its length.

#include "text/chat/control_tokens.h"

#include <algorithm>
#include <bitset>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"
#include "text/reply/reply_form.h"

namespace shardlm {
namespace {

using SpellingSet = std::set<std::string, std::less<>>;

constexpr char first_flip = 1;
constexpr char second_flip = 2;

bool is_reply_marker(std::string_view spelling) {
  return std::ranges::find(reply_markers, spelling) != reply_markers.end();
}

// Other added tokens are words, runs of white space or, as in Gemma, the tags of HTML.
bool is_markup(const AddedToken& token, const ChatTemplate* chat_template) {
  const std::string& text = token.content;
  if (token.is_special) return !trim(text).empty();
  if (is_reply_marker(text) || text == "<tool_response>" || text == "</tool_response>") return true;
  if (text.size() < 3 || text.find_first_of("<>[]|#") == std::string::npos) return false;
  return text.starts_with("<|") || text.starts_with("<｜") ||
         (chat_template != nullptr && chat_template->mentions(text));
}

// "im_end" of "<|im_end|>", of "im_end|> and on" and of "im_end".
std::string_view bare_name(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of("<[|/"), text.size()));
  return text.substr(0, text.find_first_of(">]|"));
}

// A letter or digit that stays one when flipped, so that quoting or a change of case keeps the
// flip.
size_t byte_to_flip(std::string_view spelling) {
  const auto* steady = std::ranges::find_if(spelling, [](char byte) {
    return (byte >= 'd' && byte <= 'w') || (byte >= 'D' && byte <= 'W') ||
           (byte >= '0' && byte <= '7');
  });
  if (steady != spelling.end()) return steady - spelling.begin();
  // Only a character's last byte can change and leave valid UTF-8.
  size_t last = 0;
  while (last + 1 < spelling.size() && character_start(spelling, last + 1) == 0)
    ++last;
  return last;
}

// Those of `mentioned` at which the template takes an assistant's content apart.
SpellingSet find_read_markers(const ChatTemplate& chat, const std::vector<std::string>& mentioned) {
  const auto render = [&](const std::string& content, bool is_last) {
    std::vector<ChatMessage> messages{{"user", "a"}, {"assistant", content}};
    if (!is_last) messages.push_back({"user", "b"});
    return chat.sample(messages_json(messages));
  };
  const auto breaks = [&](const std::string& marker, const std::string& rest, bool is_last) {
    const auto keeps = [&](const std::string& middle) {
      const std::string start = fmt::format("sample{}text", middle);
      const std::string text = render(start + rest, is_last);
      return text.empty() || text.find(start) != std::string::npos;
    };
    return !keeps(marker) && keeps("_");
  };
  SpellingSet markers;
  for (const std::string& marker : mentioned) {
    if (breaks(marker, "", true) || breaks(marker, "", false)) markers.insert(marker);
  }
  // An opening marker may be looked for only where a closing one follows.
  for (const std::string& closing : SpellingSet(markers)) {
    for (const std::string& marker : mentioned) {
      if (breaks(marker, closing + "end", true)) markers.insert(marker);
    }
  }
  return markers;
}

std::vector<uint32_t> flipped_bytes(std::string_view one, std::string_view other, char flip) {
  std::vector<uint32_t> offsets;
  for (uint32_t offset = 0; offset < one.size(); ++offset) {
    if ((one[offset] ^ other[offset]) == flip) offsets.push_back(offset);
  }
  return offsets;
}

bool differs_only_by(char flip, std::string_view one, std::string_view other) {
  return std::ranges::equal(one, other, [&](char a, char b) { return a == b || (a ^ b) == flip; });
}

// As Tokenizer::encode takes them.
std::vector<uint32_t> characters_at(std::string_view text, std::vector<uint32_t> offsets) {
  for (uint32_t& offset : offsets) {
    offset = static_cast<uint32_t>(character_start(text, offset));
  }
  std::ranges::sort(offsets);
  offsets.erase(std::ranges::unique(offsets).begin(), offsets.end());
  return offsets;
}

}  // namespace

class ControlTokens::Spellings {
 public:
  Spellings() = default;

  Spellings(const Tokenizer& tokenizer, const ChatTemplate* chat_template) {
    std::vector<std::string> mentioned;
    for (const AddedToken& token : tokenizer.added_tokens()) {
      if (!is_markup(token, chat_template)) continue;
      const std::string& text = token.content;
      for (size_t size = 1; size < text.size(); ++size) {
        starts_.try_emplace(text.substr(0, size), false);
      }
      starts_[text] = true;
      first_bytes_.set(static_cast<unsigned char>(text.front()));
      names_.emplace(bare_name(text));
      longest_ = std::max(longest_, text.size());
      const bool is_mentioned = chat_template != nullptr && chat_template->mentions(text);
      if (is_mentioned && !is_reply_marker(text)) mentioned.push_back(text);
      // Any text may rightly become the token for unknown characters.
      if (!tokenizer.folds_text() || lower_case(bare_name(text)) == "unk") continue;
      const std::vector<int32_t> ids = tokenizer.encode(text, /*add_special_tokens=*/false);
      if (ids.size() == 1) by_id_[ids.front()] = text;
    }
    if (!by_id_.empty()) folding_tokenizer_ = tokenizer;
    if (chat_template != nullptr) read_markers_ = find_read_markers(*chat_template, mentioned);
  }

  // The bytes of the longest spelling that the text starts with, or 0.
  size_t match(std::string_view text) const {
    size_t matched = 0;
    if (text.empty() || !first_bytes_[static_cast<unsigned char>(text.front())]) return matched;
    for (size_t size = 1; size <= text.size(); ++size) {
      const auto found = starts_.find(text.substr(0, size));
      if (found == starts_.end()) break;
      if (found->second) matched = size;
    }
    return matched;
  }

  bool is_only_spellings(std::string_view text) const {
    while (const size_t size = match(trim_start(text)))
      text = trim_start(text).substr(size);
    return trim(text).empty();
  }

  // A byte of each spelling.
  std::vector<uint32_t> find_whole(std::string_view text, size_t reply_begin) const {
    std::vector<uint32_t> offsets;
    for (size_t offset = 0; offset < text.size(); ++offset) {
      const std::string_view spelling = text.substr(offset, match(text.substr(offset)));
      if (spelling.empty()) continue;
      if (offset >= reply_begin &&
          (is_reply_marker(spelling) || read_markers_.contains(spelling))) {
        offset += spelling.size() - 1;
      } else {
        offsets.push_back(static_cast<uint32_t>(offset + byte_to_flip(spelling)));
      }
    }
    return offsets;
  }

  // A byte of each end that the template's brackets, or the next string, may make a spelling of.
  std::vector<uint32_t> find_partial(std::string_view whole) const {
    std::vector<uint32_t> offsets;
    const auto add = [&](std::string_view part) {
      offsets.push_back(static_cast<uint32_t>(part.data() - whole.data() + byte_to_flip(part)));
    };
    const std::string_view text = trim(whole);
    const std::string_view name = bare_name(text.substr(0, longest_));
    if (!name.empty() && names_.contains(name) && match(text) == 0) add(name);
    for (size_t size = 1; size <= std::min(text.size(), longest_); ++size) {
      const std::string_view end = text.substr(text.size() - size);
      const auto found = starts_.find(end);
      if (found != starts_.end() && !found->second) add(end);
    }
    return offsets;
  }

  bool covers(std::string_view text, size_t offset) const {
    for (size_t back = 0; back <= std::min(offset, longest_); ++back) {
      if (match(text.substr(offset - back)) > back) return true;
    }
    return false;
  }

  // `offsets` as Tokenizer::encode takes them, with one more for each control token that only the
  // normalizer would make, as NFKC does of full-width brackets.
  std::vector<uint32_t> literal_of(std::string_view text, std::vector<uint32_t> offsets) const {
    offsets = characters_at(text, std::move(offsets));
    if (!folding_tokenizer_) return offsets;
    for (const auto& [id, begin, end] :
         folding_tokenizer_->locate(text, /*add_special_tokens=*/false, text.size(), offsets)) {
      const auto found = by_id_.find(id);
      const std::string_view source = trim_start(text.substr(begin, end - begin));
      if (found == by_id_.end() || source.find(trim(found->second)) != std::string::npos) continue;
      offsets.push_back(static_cast<uint32_t>(end - source.size()));
    }
    return characters_at(text, std::move(offsets));
  }

 private:
  // Every start of a spelling, and whether it is a whole one.
  std::map<std::string, bool, std::less<>> starts_;
  std::bitset<256> first_bytes_;
  size_t longest_ = 0;
  SpellingSet names_;
  SpellingSet read_markers_;
  // Both only for a tokenizer that folds text.
  std::optional<Tokenizer> folding_tokenizer_;
  std::map<int32_t, std::string> by_id_;
};

// Copies a template's variables with a byte of each spelling flipped.
class ControlTokens::Disguiser {
 public:
  Disguiser(const Spellings& spellings, char whole_flip, char partial_flip)
      : spellings_(spellings), whole_flip_(whole_flip), partial_flip_(partial_flip) {}

  bool found_whole = false;
  bool found_partial = false;
  bool flips_partial_keys = true;

  Json variables(const Json& given) {
    Json copy = Json::object();
    for (const auto& [name, member] : given.items()) {
      if (name == "messages") {
        Json& messages = copy[name] = Json::array();
        for (const Json& item : member)
          messages.push_back(message(item));
      } else {
        const auto* setting = member.get_ptr<const std::string*>();
        const bool is_bare = setting != nullptr && spellings_.is_only_spellings(*setting);
        copy[name] = is_bare ? member : value(member);
      }
    }
    return copy;
  }

 private:
  Json message(const Json& given) {
    const bool is_reply = member_or_null(given, "role") == "assistant";
    if (!given.is_object()) return value(given);
    return members(given, [&](const std::string& key, const Json& member) -> Json {
      const auto* content = member.get_ptr<const std::string*>();
      if (content == nullptr) return value(member);
      // Templates build markup from a role, as in <|user|>.
      if (key == "role") return whole_flipped(*content, *content);
      return text(*content, key == "content" && is_reply ? 0 : std::string_view::npos);
    });
  }

  // Parsing has limited the depth.
  Json value(const Json& given) {
    if (given.is_string()) return text(given.get_ref<const std::string&>());
    if (given.is_object()) {
      return members(given, [&](const std::string&, const Json& member) { return value(member); });
    }
    if (!given.is_array()) return given;
    Json copy = Json::array();
    for (const Json& item : given)
      copy.push_back(value(item));
    return copy;
  }

  Json members(const Json& object,
               const std::function<Json(const std::string&, const Json&)>& copy_of) {
    Json copy = Json::object();
    // Inserting by key would take the square of the size.
    auto& list = copy.get_ref<Json::object_t&>();
    list.reserve(object.size());
    for (const auto& [key, member] : object.items()) {
      list.emplace_back(flips_partial_keys ? text(key) : whole_flipped(key, key),
                        copy_of(key, member));
    }
    return copy;
  }

  std::string text(const std::string& given, size_t reply_begin = std::string_view::npos) {
    std::string copy = given;
    for (const uint32_t offset : spellings_.find_partial(given)) {
      copy[offset] = static_cast<char>(given[offset] ^ partial_flip_);
      found_partial = true;
    }
    return whole_flipped(given, std::move(copy), reply_begin);
  }

  std::string whole_flipped(const std::string& given, std::string copy,
                            size_t reply_begin = std::string_view::npos) {
    for (const uint32_t offset : spellings_.find_whole(given, reply_begin)) {
      copy[offset] = static_cast<char>(given[offset] ^ whole_flip_);
      found_whole = true;
    }
    return copy;
  }

  const Spellings& spellings_;
  char whole_flip_;
  char partial_flip_;
};

ControlTokens::ControlTokens() : spellings_(std::make_shared<const Spellings>()) {}

ControlTokens::ControlTokens(const Tokenizer& tokenizer, const ChatTemplate* chat_template)
    : spellings_(std::make_shared<const Spellings>(tokenizer, chat_template)) {}

GuardedText ControlTokens::guard(const Json& variables, const Render& render) const {
  const auto render_with = [&](char whole_flip, char partial_flip) {
    return render(Disguiser(*spellings_, whole_flip, partial_flip).variables(variables));
  };
  Disguiser first(*spellings_, first_flip, 0);
  const std::string disguised = render(first.variables(variables));
  std::string text = disguised;
  std::vector<uint32_t> offsets;
  if (first.found_whole) {
    const std::string other = render_with(second_flip, 0);
    if (other.size() != text.size()) {
      throw InputError(
          "messages spell a control token, and the chat template rewrites that text so that it "
          "cannot be told from markup; remove the spelling");
    }
    offsets = flipped_bytes(text, other, first_flip ^ second_flip);
    for (const uint32_t offset : offsets)
      text[offset] ^= first_flip;
  }
  if (first.found_partial) {
    std::string other;
    try {
      other = render_with(first_flip, first_flip);
      // A template that sorts keys, as Gemma 4's does, may have moved a flipped one.
      if (!differs_only_by(first_flip, disguised, other)) {
        Disguiser values(*spellings_, first_flip, first_flip);
        values.flips_partial_keys = false;
        other = render(values.variables(variables));
      }
    } catch (const InputError&) {
      // Part of a spelling may be a word that the template knows. Then it is no one's text.
      other.clear();
    }
    if (other.size() == text.size()) {
      const std::vector<uint32_t> partial = flipped_bytes(disguised, other, first_flip);
      offsets.insert(offsets.end(), partial.begin(), partial.end());
    }
  }
  std::erase_if(offsets, [&](uint32_t offset) { return !spellings_->covers(text, offset); });
  offsets = spellings_->literal_of(text, std::move(offsets));
  return {std::move(text), std::move(offsets)};
}

std::vector<uint32_t> ControlTokens::find_in(std::string_view text, size_t reply_begin) const {
  return spellings_->literal_of(text, spellings_->find_whole(text, reply_begin));
}

bool ControlTokens::is_at_start_of(std::string_view text) const {
  return spellings_->match(text) > 0;
}

}  // namespace shardlm
