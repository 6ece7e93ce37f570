// The files for text that a GGUF file's metadata stands for. Each throws InputError.
#pragma once

#include <cstdint>
#include <string>

#include "formats/gguf/header.h"

namespace shardlm::gguf {

// By their numbers in a file.
enum class TokenType : uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

// SentencePiece's stand-in for a space.
constexpr std::string_view word_mark = "\xE2\x96\x81";

// A file names at most three ends of a reply, so llama.cpp also knows some by their spelling.
bool is_usual_end(std::string_view token);

bool has_vocabulary(const Header& header);

// The text of tokenizer.json.
std::string read_tokenizer(const Header& header);
Json read_tokenizer_config(const Header& header);
Json read_generation_config(const Header& header);

}  // namespace shardlm::gguf
