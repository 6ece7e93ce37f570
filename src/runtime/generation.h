// Turns prompts and sampling settings into requests, and loads a decoder with a cache to suit them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "infer/generator.h"
#include "runtime/model.h"
#include "text/chat/control_tokens.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm {

// How a reply is sampled, and when it ends.
struct ReplySettings {
  std::optional<int64_t> max_tokens;
  std::optional<float> temperature;
  std::optional<int64_t> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  std::optional<uint64_t> seed;
  std::vector<std::string> stop_strings;
  bool ignore_eos = false;

  // A request with no prompt or seed yet. What is unset comes from the model's generation config.
  Request request_for(const ReplyDefaults& config, float unsampled_temperature = 0) const;
  // The same, and a setting that will have no effect gets a note.
  Request defaults_for(const TextFiles& files, const std::optional<Tokenizer>& tokenizer,
                       const Console& console) const;

  // Whether these or the model give any, for which a reply needs a tokenizer.
  bool has_stop_strings(const TextFiles& files) const;

  // `seed`, or a fresh one at each call.
  uint64_t next_seed() const;
};

// Makes the reply end at the model's EOS tokens, and at its template's end of turn.
void stop_at_eos(Request& request, const ReplyDefaults& defaults);

// Throws InputError, without encoding it, for a text that cannot fit the context.
std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, const GuardedText& prompt,
                                   bool add_special_tokens, int64_t context);

// Says so if memory leaves the decoder a shorter context than the model's, and than `wanted`.
void note_short_context(const Rank& rank, const TpDecoder& decoder, int64_t wanted);

// On rank 0, while the others call follow_generation(). Loads the model with a cache for `demand`,
// runs `work`, and lets the others go.
void lead_generation(const Rank& rank, const OpenedModel& model, const KvDemand& demand,
                     const std::optional<Tokenizer>& tokenizer,
                     const std::function<void(Generator& generator, int64_t context)>& work);
void follow_generation(const Rank& rank, const OpenedModel& model);

// A server's --max-context and --kv-memory.
struct ServingLimits {
  std::optional<int64_t> max_context;
  std::optional<double> kv_memory_mb;
};

// For each of the model's origins: a text that changes with all that changes the bits in the cache,
// but not with the cut.
std::vector<std::string> identify_cached_bits(const OpenedModel& model, const TpDecoder& decoder);

// Collective. Its cache suits requests that are not known yet.
TpDecoder load_for_serving(const Rank& rank, const OpenedModel& model, const ServingLimits& limits);

}  // namespace shardlm
