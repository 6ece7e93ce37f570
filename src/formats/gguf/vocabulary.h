// The files for text that a GGUF file's metadata stands for. Each throws InputError.
#pragma once

#include <cstdint>
#include <string>

#include "formats/gguf/header.h"

namespace shardlm::gguf {

// By their numbers in a file.
enum class TokenType : uint8_t { normal = 1, unknown, control, user_defined, unused, byte };

constexpr std::string_view template_key = "tokenizer.chat_template";

// SentencePiece's stand-in for a space.
constexpr std::string_view word_mark = "\xE2\x96\x81";

// A file names at most three ends of a reply, so llama.cpp also knows some by their spelling.
bool is_usual_end(std::string_view token);

// Gemma 4's special tokens that a file has as user-defined, so that llama.cpp's parser sees them.
bool is_shown_by_gemma4(std::string_view token);

bool has_vocabulary(const Header& header);

// The text of tokenizer.json.
std::string read_tokenizer(const Header& header);
Json read_tokenizer_config(const Header& header);
Json read_generation_config(const Header& header);

// llama.cpp gives a chat the BOS that it gives a plain prompt, so some files' templates leave that
// out. Here a chat's tokens come from its template alone, so this puts it in.
std::string read_template(const Header& header);
bool mentions_bos(std::string_view chat_template, std::string_view bos);

}  // namespace shardlm::gguf
