// Reads messages from standard input: from a pipe, one a line; on a terminal, with editing and
// history, and of any number of lines.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace shardlm {

// Whether a person is there. The process that they started must then call hold_terminal().
bool is_chat_interactive();

struct ChatInput {
  // Without its last line's ending.
  std::string text;
  // It has several lines, or stood in """, so it is a message whatever it starts with.
  bool is_literal = false;
};

class LineReader {
 public:
  LineReader();
  ~LineReader();

  bool is_interactive() const { return editor_ != nullptr; }

  // Nothing at the end of input.
  std::optional<ChatInput> read();

  // Only a person can say yes.
  bool confirm(std::string_view question);

  // Whether Ctrl-C was pressed after the latest input, and since take_interrupts().
  bool has_interrupt() const;
  void take_interrupts();

 private:
  class Editor;

  std::unique_ptr<Editor> editor_;
};

}  // namespace shardlm
