#include "measure/perplexity.h"

#include <algorithm>

#include "base/error.h"
#include "formats/json/json_file.h"
#include "text/tokenizer/long_text.h"

namespace shardlm {
namespace {

std::vector<int32_t> read_ids(const std::string& file, const OpenedModel& model) {
  std::string text = read_text_file(file);
  size_t kept = 0;
  for (size_t index = 0; index < text.size(); ++index) {
    if (text[index] != '\r' || text[index + 1] != '\n') text[kept++] = text[index];
  }
  text.resize(kept);

  const Tokenizer tokenizer = model.text.open_tokenizer();
  std::vector<int32_t> ids;
  try {
    ids = encode_in_pieces(tokenizer, text);
  } catch (const InputError& error) {
    throw InputError("{}: {}", file, error.what());
  }
  if (ids.size() < 2) throw InputError("{}: it takes at least two tokens to predict one", file);
  if (const int32_t id = std::ranges::max(ids); id >= model.spec.vocabulary) {
    throw InputError("{}: has token {}, but the model's vocabulary ends at {}", file, id,
                     model.spec.vocabulary - 1);
  }
  return ids;
}

}  // namespace

TextScore score_file(const Rank& rank, const OpenedModel& model, const std::string& file,
                     int64_t window, const std::function<void(const TextScore&)>& on_progress) {
  const std::vector<int32_t> ids = rank.is_first() ? read_ids(file, model) : std::vector<int32_t>{};
  DecoderSettings settings = model.settings_for(rank);
  settings.limits = {.tokens = 192, .sequences = 192};
  settings.kv.least_tokens = std::min(window, std::ssize(ids));
  TpDecoder decoder = model.load_when_ready(rank, settings);
  const TextScore score =
      rank.is_first() ? score_text(decoder, ids, window, on_progress) : TextScore{};
  while (decoder.step()) {
  }
  decoder.sync();
  return score;
}

}  // namespace shardlm
