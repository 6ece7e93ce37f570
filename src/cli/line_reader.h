// Reads lines from standard input: with editing and history on a terminal, plainly from a pipe.
#pragma once

#include <memory>
#include <optional>
#include <string>

struct editline;
struct history;

namespace shardlm {

class LineReader {
 public:
  LineReader();

  bool is_interactive() const { return editor_ != nullptr; }

  // Without its ending. Nothing at the end of input.
  std::optional<std::string> read_line();

 private:
  std::unique_ptr<struct history, void (*)(struct history*)> history_;
  std::unique_ptr<editline, void (*)(editline*)> editor_;
};

}  // namespace shardlm
