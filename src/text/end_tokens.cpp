#include "text/end_tokens.h"

#include <algorithm>
#include <string>
#include <vector>

#include "text/tokenizer_settings.h"

namespace shardlm {

std::optional<int32_t> find_tokenizer_eos(const std::filesystem::path& folder,
                                          const Tokenizer& tokenizer) {
  const TokenizerSettings settings(folder);
  const auto eos = settings.named_tokens.find("eos_token");
  if (eos == settings.named_tokens.end()) return std::nullopt;
  const std::vector<int32_t> ids = tokenizer.encode(eos->at("content").get<std::string>(), false);
  return ids.size() == 1 ? std::optional(ids.front()) : std::nullopt;
}

GenerationConfig read_reply_defaults(const std::filesystem::path& folder,
                                     const std::optional<Tokenizer>& tokenizer) {
  GenerationConfig config = read_generation_config(folder);
  if (config.has_own_file || !tokenizer) return config;
  const std::optional<int32_t> eos = find_tokenizer_eos(folder, *tokenizer);
  if (eos && std::ranges::count(config.eos_ids, *eos) == 0) config.eos_ids.push_back(*eos);
  return config;
}

}  // namespace shardlm
