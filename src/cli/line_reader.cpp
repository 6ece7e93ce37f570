#include "cli/line_reader.h"

#include <histedit.h>
#include <langinfo.h>
#include <unistd.h>

#include <clocale>
#include <cstdio>
#include <iostream>
#include <stdexcept>

namespace shardlm {
namespace {

constexpr int history_lines = 1000;

const char* prompt_text(EditLine* /*editor*/) {
  return "> ";
}

// The editor drops what the locale cannot decode, and the tokenizer takes UTF-8.
void use_utf8_locale() {
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
}

}  // namespace

LineReader::LineReader() : history_(nullptr, history_end), editor_(nullptr, el_end) {
  if (isatty(STDIN_FILENO) == 0 || isatty(STDERR_FILENO) == 0) return;
  use_utf8_locale();
  history_.reset(history_init());
  // It draws on standard error, which leaves standard output to the replies.
  editor_.reset(el_init("shardlm", stdin, stderr, stderr));
  if (!history_ || !editor_) throw std::runtime_error("cannot start the line editor");
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, history_lines);
  el_set(editor_.get(), EL_HIST, history, history_.get());
  el_set(editor_.get(), EL_EDITOR, "emacs");
  el_set(editor_.get(), EL_PROMPT, prompt_text);
}

std::optional<std::string> LineReader::read_line() {
  std::string line;
  if (editor_) {
    // No signal tells a rank that the window changed.
    el_resize(editor_.get());
    int length = 0;
    const char* edited = el_gets(editor_.get(), &length);
    if (edited == nullptr) return std::nullopt;
    line = edited;
  } else if (!std::getline(std::cin, line)) {
    return std::nullopt;
  }
  line.erase(line.find_last_not_of("\r\n") + 1);
  if (line.starts_with("\xEF\xBB\xBF")) line.erase(0, 3);
  if (editor_ && !line.empty()) {
    HistEvent event;
    history(history_.get(), &event, H_ENTER, line.c_str());
  }
  return line;
}

}  // namespace shardlm
