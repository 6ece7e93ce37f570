#include "cli/train_notices.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/model_config.h"
#include "text/chat/row_encoder.h"
#include "text/tokenizer/end_tokens.h"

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

// If a reply in this template is learned without any of the model's EOS tokens, says what follows.
std::optional<std::string> notice_on_end_of_turn(const fs::path& model_folder,
                                                 const fs::path& template_file) {
  try {
    TextFiles files = find_text_files(model_folder);
    const Tokenizer tokenizer = files.open_tokenizer();
    const std::vector<int32_t> model_eos_ids = read_reply_defaults(files, tokenizer).eos_ids;
    const DataRow sample = read_data_row({{"instruction", "Hello"}, {"output", "Hi"}});
    const std::vector<TrainingToken> tokens =
        RowEncoder(model_folder, template_file)
            .encode(std::get<ChatRow>(sample), std::numeric_limits<int32_t>::max())
            .back()
            .tokens;
    std::vector<int32_t> learned;
    for (const TrainingToken& token : tokens) {
      if (token.is_learned) learned.push_back(token.id);
    }
    const auto learns_any_of = [&](const std::vector<int32_t>& ids) {
      return std::ranges::find_first_of(learned, ids) != learned.end();
    };
    if (model_eos_ids.empty() || learns_any_of(model_eos_ids)) return std::nullopt;
    files.chat_template = template_file;
    const ReplyDefaults tuned = read_reply_defaults(files, tokenizer);
    const bool learns_end =
        learns_any_of(tuned.eos_ids) ||
        (tuned.end_of_turn && trim_end(tokenizer.decode(learned)).ends_with(*tuned.end_of_turn));
    return fmt::format(
        "--chat-template does not end a reply with the model's EOS token, so the trained model "
        "will not stop{}. End the assistant's turn with {{{{ eos_token }}}} in the template",
        learns_end ? " in programs that, unlike shardlm, do not stop at the template's end of turn"
                   : "");
  } catch (const InputError&) {
    // It may refuse only the sample. If it refuses the user's rows, that is reported with them.
    return std::nullopt;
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
  if (rows.chat_template) {
    if (auto notice = notice_on_end_of_turn(model_folder, *rows.chat_template)) {
      notices.push_back(std::move(*notice));
    }
  }
  return notices;
}

}  // namespace shardlm
