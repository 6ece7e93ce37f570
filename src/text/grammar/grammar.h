// Holds a reply to its form, by telling which tokens may come next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/reply/reply_form.h"
#include "text/tokenizer/tokenizer.h"

struct BridgeGrammarCompiler;
struct BridgeMatcher;

namespace shardlm {

// For a reply's schemas together.
constexpr size_t max_schema_bytes = size_t{256} * 1024;
// Up to this, a grammar is quick to make.
constexpr size_t small_schema_bytes = 4096;

// Whether this is the message of one of a matcher's errors.
bool is_schema_error(std::string_view message);

// Follows one sequence through a grammar. A copy goes on by itself, from the same place.
class GrammarMatcher {
 public:
  GrammarMatcher(const GrammarMatcher& other);
  GrammarMatcher(GrammarMatcher&&) noexcept = default;
  GrammarMatcher& operator=(const GrammarMatcher& other);
  GrammarMatcher& operator=(GrammarMatcher&&) noexcept = default;
  ~GrammarMatcher() = default;

  // Bit `id % 32` of word `id / 32` is set if that token may come next. The mask covers the model's
  // vocabulary, has the EOS ids where the reply may end, and lasts until the next call. It is empty
  // only for a complete reply of a model without EOS. Both functions throw InputError if the
  // grammar takes too much work at this place, which ends this sequence alone.
  std::span<const uint32_t> allowed_tokens();

  // Takes an allowed token, which may be an EOS.
  void accept(int32_t id);

  // Quicker than the mask, but false for an EOS and for tokens that add nothing.
  bool allows(int32_t id);

  struct Forced {
    int32_t id = 0;
    // The fixed text ends with it, so a longer token may take its place.
    bool is_last = false;
  };
  // The longest token that starts the text which must come next, if any must.
  std::optional<Forced> forced_token();

  // Whether nothing but an EOS can follow.
  bool complete() const;

 private:
  friend class GrammarCompiler;
  struct Free {
    void operator()(BridgeMatcher* matcher) const;
  };

  GrammarMatcher(BridgeMatcher* matcher, int64_t vocab_size, std::vector<int32_t> eos_ids,
                 std::vector<int32_t> silent_ids);

  std::unique_ptr<BridgeMatcher, Free> handle_;
  int64_t vocab_size_;
  std::vector<int32_t> eos_ids_;
  // Sorted. In free text, these tokens add nothing and may come wherever an EOS may.
  std::vector<int32_t> silent_ids_;
  std::vector<uint32_t> mask_;
  bool ended_ = false;
};

// Cheap to copy, and safe to use from several threads.
class GrammarCompiler {
 public:
  // `vocab_size` is the model's. Ids that the tokenizer lacks are never allowed. The vocabulary is
  // indexed when the first grammar needs it.
  GrammarCompiler(Tokenizer tokenizer, int64_t vocab_size, std::span<const int32_t> eos_ids);

  // A matcher at a reply's first token, or none if the form leaves the model free. This may take a
  // second. Throws InputError for a strict schema that is invalid, unsupported or too large, and
  // for a prefill that does not fit.
  std::optional<GrammarMatcher> compile(const ReplyForm& form) const;

 private:
  struct Vocabulary;

  GrammarMatcher compile_whole(const ReplyForm& form) const;

  std::shared_ptr<Vocabulary> vocabulary_;
};

}  // namespace shardlm
