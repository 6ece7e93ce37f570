#include "cli/chat/line_reader.h"

#include <histedit.h>
#include <langinfo.h>
#include <unistd.h>

#include <algorithm>
#include <clocale>
#include <cstdio>
#include <cwchar>
#include <iostream>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cli/chat/keyboard.h"
#include "formats/files/characters.h"
#include "launch/output.h"
#include "launch/terminal.h"

namespace shardlm {
namespace {

constexpr int history_lines = 1000;
constexpr std::string_view triple_quote = R"(""")";
// Ctrl-U, after which Ctrl-Y brings the line back, and Ctrl-].
constexpr wchar_t kill_line_key = 0x15;
constexpr wchar_t redraw_key = 0x1D;

// The editor drops what the locale cannot decode, and the tokenizer takes UTF-8.
void use_utf8_locale() {
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
}

ChatInput chat_input_of(std::string text, bool is_quoted = false) {
  text.erase(text.find_last_not_of("\r\n") + 1);
  if (text.starts_with(utf8_byte_order_mark)) text.erase(0, utf8_byte_order_mark.size());
  const bool is_literal = is_quoted || text.find('\n') != std::string::npos;
  return {std::move(text), is_literal};
}

unsigned char redraw_line(EditLine* /*editor*/, wint_t /*key*/) {
  return CC_REFRESH;
}

unsigned char insert_line_end(EditLine* editor, wint_t /*key*/) {
  el_insertstr(editor, "\n");
  return CC_REFRESH;
}

// The editor would type the rest of a sequence that it does not know.
void bind_special_keys(EditLine* editor) {
  const auto bind = [&](const std::string& sequence, const char* command) {
    el_set(editor, EL_BIND, ("^[[" + sequence).c_str(), command, nullptr);
  };
  // Arrows with Shift, Alt or Ctrl.
  for (const std::string modifier : {"1;2", "1;3", "1;5"}) {
    bind(modifier + 'A', "redraw-line");
    bind(modifier + 'B', "redraw-line");
    bind(modifier + 'C', "em-next-word");
    bind(modifier + 'D', "ed-prev-word");
  }
  // Insert, the page keys, and F5 to F12.
  for (const int number : {2, 5, 6, 15, 17, 18, 19, 20, 21, 23, 24}) {
    bind(std::to_string(number) + '~', "redraw-line");
  }
}

}  // namespace

class LineReader::Editor {
 public:
  Editor() {
    use_utf8_locale();
    // It draws on standard error, which leaves standard output to the replies.
    editor_.reset(el_init("shardlm", stdin, stderr, stderr));
    if (!history_ || !editor_) throw std::runtime_error("cannot start the line editor");
    EditLine* editor = editor_.get();
    const cc_t interrupt_key = exchange_interrupt_key(_POSIX_VDISABLE);
    // Between lines (-x) and within them (-d), the terminal stays as hold_terminal() left it.
    for (const char* when : {"-x", "-d"}) {
      el_set(editor, EL_SETTY, when, "-icanon", "-echo", "-iexten", "-icrnl", "-inlcr", "-ixon",
             "intr=", nullptr);
    }
    HistEvent event;
    history(history_.get(), &event, H_SETSIZE, history_lines);
    el_set(editor, EL_HIST, history, history_.get());
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_CLIENTDATA, this);
    el_set(editor, EL_PROMPT, +[](EditLine* own) { return of(own).prompt_.c_str(); });
    el_set(editor, EL_GETCFN, +[](EditLine* own, wchar_t* key) { return of(own).read_key(*key); });
    el_set(editor, EL_ADDFN, "redraw-line", "", redraw_line);
    el_set(editor, EL_ADDFN, "insert-line-end", "", insert_line_end);
    el_set(editor, EL_BIND, "^]", "redraw-line", nullptr);
    el_set(editor, EL_BIND, "^[^M", "insert-line-end", nullptr);
    el_set(editor, EL_BIND, "^I", "ed-insert", nullptr);
    bind_special_keys(editor);
    keyboard.emplace(interrupt_key);
  }

  std::optional<ChatInput> read_message() {
    while (const std::optional<std::string> line = read_line("> ", /*clears=*/true)) {
      if (is_interrupted_) {
        print_log("Ctrl-D or /exit leaves.\n");
        continue;
      }
      const bool is_quoted = opens_quote(*line);
      const std::optional<std::string> text = is_quoted ? read_quoted(*line) : line;
      if (!text) continue;
      ChatInput input = chat_input_of(*text, is_quoted);
      remember(input.text);
      return input;
    }
    // The shell's prompt should not follow ours on the same line.
    print_log("\n");
    return std::nullopt;
  }

  bool confirm(std::string_view question) {
    // The editor would lose its place in a prompt that is wider than the terminal.
    print_log(std::string(question) + '\n');
    const std::optional<std::string> line = read_line("[y/N] ", /*clears=*/false);
    if (!line) print_log("\n");
    const std::string answer = lower_case(trim(line.value_or("")));
    // It may be a message that was typed ahead.
    if (answer.size() > 3) remember(*line);
    return !is_interrupted_ && (answer == "y" || answer == "yes");
  }

 private:
  static Editor& of(EditLine* editor) {
    void* self = nullptr;
    el_get(editor, EL_CLIENTDATA, static_cast<void*>(&self));
    return *static_cast<Editor*>(self);
  }

  void remember(std::string_view text) {
    const std::string entry(text.substr(0, text.find_last_not_of("\r\n") + 1));
    HistEvent event;
    if (!entry.empty()) history(history_.get(), &event, H_ENTER, entry.c_str());
  }

  // With its ending. Ctrl-C ends it and sets is_interrupted_, unless it `clears` a line with text.
  std::optional<std::string> read_line(std::string_view prompt, bool clears) {
    prompt_ = prompt;
    interrupt_clears_ = clears;
    is_interrupted_ = false;
    int length = 0;
    const char* line = el_gets(editor_.get(), &length);
    return line == nullptr ? std::nullopt : std::optional<std::string>(line);
  }

  // Nothing if it is given up.
  std::optional<std::string> read_quoted(std::string_view first_line) {
    std::string text(first_line.substr(triple_quote.size()));
    while (!closes_quote(text)) {
      const std::optional<std::string> line = read_line("... ", /*clears=*/false);
      if (!line) print_log("\n");
      text += line.value_or("");
      if (line && !is_interrupted_) continue;
      remember(text);
      print_log("Not sent. The Up key brings it back.\n");
      return std::nullopt;
    }
    text.resize(trim_end(text).size() - triple_quote.size());
    if (text.starts_with('\n')) text.erase(0, 1);
    return text;
  }

  // The quotes of a pasted docstring are text.
  bool opens_quote(std::string_view line) const {
    const auto is_pasted = [&](const std::string& paste) { return line.starts_with(paste); };
    return line.starts_with(triple_quote) && std::ranges::none_of(quoting_pastes_, is_pasted);
  }

  bool closes_quote(std::string_view text) const {
    text = trim_end(text);
    const auto is_pasted = [&](const std::string& paste) { return text.ends_with(paste); };
    return text.ends_with(triple_quote) && std::ranges::none_of(quoting_pastes_, is_pasted);
  }

  // Returns how many it has read.
  int read_key(wchar_t& character) {
    std::mbstate_t state{};
    while (!is_interrupted_) {
      const Keystroke key = keyboard->take();
      if (key.kind == Keystroke::Kind::end) return 0;
      if (key.kind == Keystroke::Kind::paste) {
        insert(key.text);
        character = redraw_key;
        return 1;
      }
      if (key.kind == Keystroke::Kind::interrupt) {
        const LineInfoW* line = el_wline(editor_.get());
        is_interrupted_ = !interrupt_clears_ || line->lastchar == line->buffer;
        character = is_interrupted_ ? L'\r' : kill_line_key;
        return 1;
      }
      const size_t size = std::mbrtowc(&character, key.text.data(), 1, &state);
      if (size <= 1) return 1;
      if (size == static_cast<size_t>(-1)) state = {};
    }
    // The first was taken as part of another key.
    character = L'\r';
    return 1;
  }

  void insert(const std::string& paste) {
    el_insertstr(editor_.get(), paste.c_str());
    const std::string_view text = trim_end(paste);
    const bool quotes = text.starts_with(triple_quote) || text.ends_with(triple_quote);
    if (quotes && text != triple_quote) quoting_pastes_.emplace_back(text);
  }

  std::unique_ptr<History, void (*)(History*)> history_{history_init(), history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
  std::string prompt_;
  bool interrupt_clears_ = false;
  bool is_interrupted_ = false;
  // Of earlier messages too, which the history may bring back.
  std::vector<std::string> quoting_pastes_;

 public:
  // It goes before the editor puts the modes back.
  std::optional<Keyboard> keyboard;
};

bool is_chat_interactive() {
  return isatty(STDIN_FILENO) != 0 && isatty(STDERR_FILENO) != 0;
}

LineReader::LineReader() : editor_(is_chat_interactive() ? std::make_unique<Editor>() : nullptr) {}

LineReader::~LineReader() = default;

std::optional<ChatInput> LineReader::read() {
  if (editor_) return editor_->read_message();
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  return chat_input_of(std::move(line));
}

bool LineReader::confirm(std::string_view question) {
  return editor_ && editor_->confirm(question);
}

bool LineReader::has_interrupt() const {
  return editor_ && editor_->keyboard->has_interrupt();
}

void LineReader::take_interrupts() {
  if (editor_) editor_->keyboard->take_interrupts();
}

}  // namespace shardlm
