// A file of prompts as JSON Lines: plain, packed, or from a pipe.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "formats/data/text_lines.h"
#include "formats/json/json_file.h"

namespace shardlm {

// The lines that are not blank, each without the white space around it. A copy goes on by itself.
class PromptLines {
 public:
  explicit PromptLines(TextLines lines) : lines_(std::move(lines)) {}

  std::optional<TextLine> next();

 private:
  TextLines lines_;
};

class PromptFile {
 public:
  // "-" is standard input. A pipe is first read to its end, into a Spool. Throws InputError for a
  // file that is empty, or of another kind.
  explicit PromptFile(const std::filesystem::path& path);

  // The file's own name, or one for standard input.
  const std::filesystem::path& path() const { return path_; }
  int64_t prompts() const { return prompts_; }
  // The file must outlive them.
  PromptLines lines() const { return *start_; }

  // "FILE:LINE"
  std::string name_of_line(int64_t number) const;

 private:
  void refuse_unless_prompts() const;

  std::filesystem::path path_;
  std::optional<Spool> piped_;
  std::optional<DataText> text_;
  std::optional<PromptLines> start_;
  int64_t prompts_ = 0;
};

// These two throw an InputError that names neither the file nor the line.
Json parse_prompt_line(const TextLine& line);
// "prompt", "prompt_ids" or "messages", whichever the row has.
const char* prompt_key_of(const Json& row);

}  // namespace shardlm
