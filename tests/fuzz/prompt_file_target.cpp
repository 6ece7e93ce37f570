// Follows each line of a batch as far as its id and its prompt's text.
#include <nlohmann/json.hpp>

#include "formats/data/prompt_file.h"
#include "fuzz/targets.h"
#include "serve/batch/line.h"
#include "support/temp_dir.h"
#include "text/chat/chat_writer.h"
#include "unit/text/small_tokenizers.h"

namespace shardlm {

FuzzTarget prompt_files_target() {
  std::vector<std::string> seeds{
      R"({"id": {"a": [1, "\",:"]}, "prompt": "a", "temperature": 0.5, "stop": ["b"], "seed": 1})"
      "\r\n\n"
      R"({"prompt_ids": [1, 2], "id": 12345678901234567890123, "logit_bias": {"7": -1}})",
      R"({"messages": [{"role": "human", "content": [{"type": "text", "text": "a"}]}, )"
      R"({"role": "assistant", "reasoning": "b", "tool_calls": [{"function": {"name": "f", )"
      R"("arguments": "{}"}}]}], "response_format": {"type": "json_object"}, "id": "c"})"};
  const auto folder = std::make_shared<TempDir>();
  folder->write("chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}");
  const ChatWriter writer(load_tokenizer(byte_level_json()), ChatTemplate(folder->path()));
  return {std::move(seeds), [folder, writer](std::string_view input) {
            const PromptFile file(folder->write("prompts", input));
            for (PromptLines lines = file.lines(); const auto line = lines.next();) {
              const Json row = parse_prompt_line(*line);
              const std::string id = batch::spelled_id(line->text, row);
              invariant(id.empty() ? !row.contains("id") : parse_json(id, "id") == row.at("id"),
                        "an id comes back whole");
              const chat::Request request = batch::read_line_request(row, {.is_chat = true});
              if (const auto* conversation = std::get_if<chat::Conversation>(&request.input)) {
                writer.write(*conversation->inputs.messages);
              }
            }
          }};
}

}  // namespace shardlm
