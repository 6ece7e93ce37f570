#include "cli/train_notices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "formats/model_config.h"
#include "text/end_tokens.h"
#include "text/row_encoder.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

std::vector<std::string_view> dropout_keys(const fs::path& model_folder) {
  const JsonObject config = read_text_config(model_folder);
  std::vector<std::string_view> keys{"attention_dropout", "hidden_dropout", "attn_pdrop",
                                     "embd_pdrop", "resid_pdrop"};
  std::erase_if(keys, [&](std::string_view key) { return !config.is_set(key); });
  return keys;
}

// Whether a reply in this template is learned without any token at which generation stops.
bool teaches_endless_replies(const fs::path& model_folder, const fs::path& template_file) {
  try {
    const std::vector<int32_t> eos_ids =
        read_reply_defaults(model_folder, Tokenizer(model_folder)).eos_ids;
    if (eos_ids.empty()) return false;
    const DataRow sample = read_data_row({{"instruction", "Hello"}, {"output", "Hi"}});
    const std::vector<TrainingToken> tokens =
        RowEncoder(model_folder, template_file)
            .encode(std::get<ChatRow>(sample), std::numeric_limits<int32_t>::max())
            .back()
            .tokens;
    return std::ranges::none_of(tokens, [&](const TrainingToken& token) {
      return token.is_learned && std::ranges::count(eos_ids, token.id) > 0;
    });
  } catch (const InputError&) {
    // It may refuse only the sample. If it refuses the user's rows, that is reported with them.
    return false;
  }
}

}  // namespace

std::vector<std::string> training_notices(const fs::path& model_folder, const RowSettings& rows) {
  std::vector<std::string> notices;
  if (is_multimodal(model_folder)) {
    notices.emplace_back("only the text model is trained and saved; the vision tower is skipped");
  }
  if (const auto keys = dropout_keys(model_folder); !keys.empty()) {
    notices.push_back(fmt::format("training is without dropout, though config.json sets {}",
                                  fmt::join(keys, ", ")));
  }
  if (rows.chat_template && teaches_endless_replies(model_folder, *rows.chat_template)) {
    notices.emplace_back(
        "--chat-template does not end a reply with the model's EOS token, so the trained model "
        "will not stop. End the assistant's turn with {{ eos_token }} in the template, or give "
        "generate and chat the template's end of turn as --stop");
  }
  return notices;
}

}  // namespace shardlm
