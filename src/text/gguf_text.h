// A model's tokenizer, template, ends and sampling defaults as a GGUF file's metadata.
#pragma once

#include <cstdint>
#include <filesystem>

#include "formats/gguf/writer.h"
#include "text/text_files.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm {

// The vocabulary is padded to `size`. Throws InputError for a tokenizer that GGUF cannot describe.
void add_gguf_text(const TextFiles& files, const Tokenizer& tokenizer,
                   const ReplyDefaults& defaults, int64_t size, gguf::HeaderWriter& header);

// Throws InputError unless that file's tokenizer cuts a sample of text as the model's does.
void check_gguf_tokenizer(const Tokenizer& tokenizer, const std::filesystem::path& file);

}  // namespace shardlm
