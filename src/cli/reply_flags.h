// The flags that say how a reply is sampled and when it ends.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/flags.h"
#include "infer/generator.h"
#include "text/text_files.h"

namespace shardlm {

struct ReplyFlags {
  std::optional<int64_t> max_tokens;
  std::optional<float> temperature;
  std::optional<int64_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::optional<int64_t> seed;
  std::vector<std::string> stop_strings;
  bool ignore_eos = false;

  void add_to(Flags& flags);

  // A request with no prompt or seed yet. Unset flags come from the model's generation config, and
  // a setting that will have no effect gets a notice.
  Request defaults_for(const TextFiles& files, const std::optional<Tokenizer>& tokenizer) const;

  // Whether the flags or the model give any, for which a reply needs a tokenizer.
  bool has_stop_strings(const TextFiles& files) const;

  // --seed, or a fresh one at each call.
  uint64_t next_seed() const;
};

}  // namespace shardlm
