#include "formats/data/prompt_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/error.h"
#include "formats/data/row_index.h"
#include "formats/files/characters.h"
#include "formats/json/json_member.h"

namespace shardlm {
namespace {

// A file in which so many lines come before any prompt is taken to be of another kind.
constexpr int lines_to_first_prompt = 100;

void copy_pipe(int descriptor, const std::filesystem::path& path, Spool& spool) {
  std::array<char, 65536> block{};
  while (const ssize_t count = read(descriptor, block.data(), block.size())) {
    if (count > 0) {
      spool.append({block.data(), static_cast<size_t>(count)});
    } else if (errno != EINTR) {
      throw InputError("{}: cannot be read: {}", path.string(), std::strerror(errno));
    }
  }
}

}  // namespace

std::optional<TextLine> PromptLines::next() {
  while (std::optional<TextLine> line = lines_.next()) {
    // Files that were joined may each have had one.
    if (line->text.starts_with(utf8_byte_order_mark)) {
      line->text.erase(0, utf8_byte_order_mark.size());
    }
    line->text = std::string(trim(line->text));
    if (!line->text.empty() || line->is_too_long) return line;
  }
  return std::nullopt;
}

PromptFile::PromptFile(const std::filesystem::path& path)
    : path_(path == "-" ? "/dev/stdin" : path) {
  std::filesystem::path stored = path_;
  if (std::error_code unreadable; path == "-" || is_other(path, unreadable)) {
    const Descriptor pipe(path == "-" ? dup(STDIN_FILENO)
                                      : open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (!pipe.is_open()) {
      throw InputError("{}: cannot be read: {}", path_.string(), std::strerror(errno));
    }
    copy_pipe(pipe.number(), path_, piped_.emplace());
    stored = fmt::format("/proc/self/fd/{}", piped_->address().descriptor);
  }
  // DataText would give only the columns that training reads.
  if (BinaryFile(stored).read_text(0, 4) == "PAR1") {
    throw InputError("{}: is a Parquet file; save its rows as JSON Lines", path_.string());
  }
  text_.emplace(stored, ColumnChoices{}, Unpacking{});

  // A lone carriage return ends lines only in a file that has no line feeds.
  const std::optional<TextLine> first = TextLines(*text_, 0).next();
  start_.emplace(TextLines(*text_, max_row_bytes, first && !first->has_ending ? '\r' : '\n'));
  refuse_unless_prompts();
  for (PromptLines all = lines(); all.next();)
    ++prompts_;
}

std::string PromptFile::name_of_line(int64_t number) const {
  return fmt::format("{}:{}", path_.string(), number);
}

void PromptFile::refuse_unless_prompts() const {
  PromptLines first_lines = lines();
  std::string first_fault;
  for (int count = 0; count < lines_to_first_prompt; ++count) {
    const std::optional<TextLine> line = first_lines.next();
    if (!line) break;
    try {
      prompt_key_of(parse_prompt_line(*line));
      return;
    } catch (const InputError& error) {
      if (count > 0) continue;
      first_fault = fmt::format("{}: {}", name_of_line(line->number), error.what());
      // An array's last row would pass, as no comma follows it.
      if (line->text.starts_with('[') && !line->text.ends_with(']')) break;
    }
  }
  refuse_other_formats(path_, text_->read_text(0, scanner_lookahead));
  throw InputError(first_fault.empty() ? path_.string() + " holds no prompts" : first_fault);
}

Json parse_prompt_line(const TextLine& line) {
  if (line.is_too_long) {
    throw InputError("the line is longer than {} MiB, the limit", max_row_bytes / mebibyte);
  }
  if (!line.text.starts_with('{') || line.text.size() == 1) {
    throw InputError(R"(each line must be an object, whole, as in JSON Lines: {"prompt": "..."})");
  }
  try {
    return parse_json(line.text, "", DuplicateKeys::refuse);
  } catch (const InputError& error) {
    // The parser names no text here, and takes the line for the first.
    std::string message = std::string(error.what()).substr(2);
    constexpr std::string_view start = "not valid JSON at line 1, ";
    if (message.starts_with(start)) message.replace(0, start.size(), "not valid JSON at ");
    throw InputError(message);
  }
}

const char* prompt_key_of(const Json& row) {
  constexpr std::array keys{"prompt", "prompt_ids", "messages"};
  const auto has = [&](const char* key) { return find_member(row, key) != nullptr; };
  if (std::ranges::count_if(keys, has) != 1) {
    throw InputError(
        R"(each line must be an object with one of "prompt", "prompt_ids" and "messages")");
  }
  return *std::ranges::find_if(keys, has);
}

}  // namespace shardlm
