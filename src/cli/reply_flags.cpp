#include "cli/reply_flags.h"

#include <fmt/format.h>
#include <random>

#include "formats/generation_config.h"
#include "launch/output.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm {

void ReplyFlags::add_to(Flags& flags) {
  flags.add_number({"--max-tokens", "N", "Longest reply (default: until EOS or a full context)"},
                   max_tokens, {1, 2e9});
  flags.add_number({"--temperature", "T", "0 is greedy; higher is more varied"}, temperature,
                   {0, 100});
  flags.add_number({"--top-k", "K", "Sample among the K likeliest tokens; 0 keeps all"}, top_k,
                   {0, 2e9});
  flags.add_number({"--top-p", "P", "Keep the likeliest tokens that add up to P"}, top_p, {0, 1});
  flags.add_number({"--min-p", "P", "Keep tokens at least P times as likely as the best"}, min_p,
                   {0, 1});
  flags.add_number({"--repetition-penalty", "X", "Above 1, discourages tokens seen before"},
                   repetition_penalty, {0.01, 100});
  flags.add_number({"--presence-penalty", "X", "Lowers the logit of a token in the reply so far"},
                   presence_penalty, {-100, 100});
  flags.add_number({"--frequency-penalty", "X", "The same, for each time that it occurs"},
                   frequency_penalty, {-100, 100});
  flags.add_number({"--seed", "N", "Makes sampling repeatable (default: random)"}, seed, {0, 9e18});
  flags.add_texts({"--stop", "TEXT", "Ends the reply before this text; may be given again"},
                  stop_strings);
  flags.add_switch("--ignore-eos", "Go on after an end-of-sequence token", ignore_eos);
}

Request ReplyFlags::defaults_for(const TextFiles& files,
                                 const std::optional<Tokenizer>& tokenizer) const {
  const ReplyDefaults config = read_reply_defaults(files, tokenizer);
  Request request{
      .sampling = {.temperature = temperature.value_or(config.do_sample ? config.temperature : 0),
                   .top_k = top_k.value_or(config.top_k),
                   .top_p = top_p.value_or(config.top_p),
                   .min_p = min_p.value_or(config.min_p),
                   .repetition_penalty = repetition_penalty.value_or(config.repetition_penalty),
                   .presence_penalty = presence_penalty,
                   .frequency_penalty = frequency_penalty},
      .max_tokens = max_tokens ? max_tokens : config.max_new_tokens,
      .eos_ids = ignore_eos ? std::vector<int32_t>{} : config.eos_ids,
      .stop_strings = stop_strings.empty() ? config.stop_strings : stop_strings,
  };
  if (config.end_of_turn && !ignore_eos) request.stop_strings.push_back(*config.end_of_turn);

  for (const std::string& key : config.unsupported) {
    print_log(fmt::format("note: the model's generation setting {} is not applied\n", key));
  }
  if (!temperature && request.sampling.temperature == 0 && (top_k || top_p || min_p)) {
    print_log("note: this model is greedy by default; add --temperature to sample\n");
  }
  return request;
}

bool ReplyFlags::has_stop_strings(const TextFiles& files) const {
  return !stop_strings.empty() ||
         !read_generation_config(files.generation_folder).stop_strings.empty();
}

uint64_t ReplyFlags::next_seed() const {
  if (seed) return *seed;
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>()(entropy);
}

}  // namespace shardlm
