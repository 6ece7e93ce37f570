// The Modelfile with which Ollama takes a GGUF file. Ollama cannot run the file's Jinja template,
// and would put one of its own in its place.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/text_files.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm {

// For turns of text, without tools. None if the model has no template, or one that does more than
// put fixed text between the messages.
std::optional<std::string> make_modelfile(std::string_view gguf_name, const TextFiles& files,
                                          const Tokenizer& tokenizer,
                                          const ReplyDefaults& defaults);

}  // namespace shardlm
