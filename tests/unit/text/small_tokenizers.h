// Tokenizers that are small enough to read, in the two styles that models use.
#pragma once

#include <fmt/format.h>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"
#include "support/temp_dir.h"
#include "text/tokenizer/tokenizer.h"

namespace shardlm {

// In both, ids 0 to 255 are the bytes, the longer tokens follow, and the last one is special.
constexpr int32_t bos_id = 260;

inline std::string small_tokenizer_json(std::string_view steps, std::string_view model) {
  constexpr std::string_view bos = R"(
    "added_tokens": [{"id": 260, "content": "<s>", "special": true, "normalized": false,
                      "single_word": false, "lstrip": false, "rstrip": false}],
    "post_processor": {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}},
                 {"Sequence": {"id": "A", "type_id": 0}}],
      "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [260], "tokens": ["<s>"]}}})";
  return fmt::format(R"({{{}, {}, "model": {{"type": "BPE", {}}}}})", bos, steps, model);
}

// GPT-2's style. Token 258 is the end of one "é" and the start of the next.
inline std::string byte_level_json() {
  std::string vocabulary;
  unsigned next = 0x100;
  for (unsigned byte = 0; byte < 256; ++byte) {
    const bool moved = byte <= 0x20 || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD;
    vocabulary += fmt::format(R"("\u{:04x}": {}, )", moved ? next++ : byte, byte);
  }
  const std::string step =
      R"({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true})";
  return small_tokenizer_json(R"("pre_tokenizer": )" + step + R"(, "decoder": )" + step,
                              R"("vocab": {)" + vocabulary +
                                  R"("aa": 256, "Ġa": 257, "©Ã": 258, "aaaa": 259},
                                     "merges": ["a a", "Ġ a", "aa aa"])");
}

// Llama 2's style.
inline std::string sentencepiece_json() {
  std::string vocabulary;
  for (unsigned byte = 0; byte < 256; ++byte) {
    vocabulary += fmt::format(R"("<0x{:02X}>": {}, )", byte, byte);
  }
  constexpr std::string_view steps = R"(
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first",
                      "split": false},
    "decoder": {"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})";
  return small_tokenizer_json(steps, R"("vocab": {)" + vocabulary +
                                         R"("▁": 256, "▁a": 257, "a": 258, "aa": 259},
                                            "merges": ["▁ a", "a a"], "byte_fallback": true)");
}

inline Tokenizer load_tokenizer(std::string_view json) {
  const TempDir folder;
  folder.write("tokenizer.json", json);
  return Tokenizer(folder.path());
}

// The message of the InputError that a call throws.
template <class Call>
std::string input_error_of(const Call& call) {
  try {
    call();
  } catch (const InputError& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace shardlm
