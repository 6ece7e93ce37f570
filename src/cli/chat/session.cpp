#include "cli/chat/session.h"

#include <fmt/format.h>
#include <algorithm>
#include <cctype>
#include <deque>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/error.h"
#include "cli/advice.h"
#include "cli/chat/conversation_file.h"
#include "cli/console.h"
#include "formats/files/characters.h"
#include "launch/output.h"

namespace shardlm {
namespace {

constexpr std::string_view chat_help = R"(/retry       Another reply to the last message
/save FILE   Save the conversation, as a row for train --data
/load FILE   Go on from a saved conversation
/reset       Start over
/undo        Go back to before /retry, /load or /reset
/exit        Leave, as Ctrl-D does
Ctrl-C       Stop a reply, or clear the line
Alt-Enter    A new line; or put several between """ and """
)";

struct Transcript {
  // All of them, though the model sees only those from `first_seen` on.
  Json messages = Json::array();
  size_t first_seen = 0;
  // A message whose reply was stopped before it began.
  std::optional<std::string> unanswered;
  // Of what this conversation was when it was saved or loaded. Such a file may be replaced.
  std::set<size_t> stored_digests;

  int count_turns() const {
    const auto is_turn = [](const Json& message) { return message.at("role") != "system"; };
    return static_cast<int>(std::ranges::count_if(messages, is_turn));
  }
};

// "/word", which a path such as "/etc/hosts" is not.
bool looks_like_command(std::string_view word) {
  const auto is_letter = [](unsigned char letter) { return std::isalpha(letter) != 0; };
  return word.size() > 1 && word[0] == '/' && std::ranges::all_of(word.substr(1), is_letter);
}

void tell_user(std::string_view text) {
  print_log(inert_text(text) + '\n');
}

class ChatSession {
 public:
  ChatSession(LineReader& reader, const Responder& responder,
              const std::optional<std::string>& system)
      : reader_(reader), responder_(responder) {
    if (system) blank_.messages.push_back({{"role", "system"}, {"content", *system}});
    present_ = blank_;
  }

  void run() {
    for (auto input = reader_.read(); input; input = reader_.read()) {
      const std::string_view line = input->is_literal ? "" : trim_end(input->text);
      if (line == "/exit" || line == "/quit" || line == "/bye") return;
      if (trim(input->text).empty()) continue;
      failure_lead_ = "not sent";
      try {
        if (!run_command(line)) ask(input->text);
      } catch (const InputError& error) {
        // A person can try again, and keeps the conversation.
        if (!reader_.is_interactive()) throw;
        tell_user(fmt::format("{}: {}", failure_lead_, with_usable_advice(error.what(), "chat")));
      }
      if (reader_.is_interactive()) print_log("\n");
    }
  }

 private:
  // False for a message.
  bool run_command(std::string_view line) {
    const std::string_view word = line.substr(0, line.find_first_of(white_space));
    const std::string_view argument = trim(line.substr(word.size()));
    if (line == "/help" || line == "/?") {
      print_log(chat_help);
    } else if (line == "/retry") {
      retry();
    } else if (line == "/reset") {
      reset();
    } else if (line == "/undo") {
      undo();
    } else if (word == "/save") {
      failure_lead_ = "not saved";
      save(path_in(word, argument));
    } else if (word == "/load") {
      failure_lead_ = "not loaded";
      load(path_in(word, argument));
    } else if (reader_.is_interactive() && looks_like_command(word)) {
      throw InputError(
          R"({}{} is no command; /help lists them. To send it as a message, put it between """ and """)",
          word, argument.empty() ? "" : " ...");
    } else {
      return false;
    }
    return true;
  }

  static std::filesystem::path path_in(std::string_view command, std::string_view argument) {
    if (argument.empty()) throw InputError("name a file, as in {} chat.jsonl", command);
    return typed_path(argument);
  }

  void ask(const std::string& text) {
    Transcript next = present_;
    next.messages.push_back({{"role", "user"}, {"content", text}});
    if (answer(next, /*attempt=*/0)) {
      present_ = std::move(next);
    } else {
      present_.unanswered = text;
      tell_user("Stopped before the reply, so the message is left out. /retry sends it again.");
    }
  }

  void retry() {
    if (present_.unanswered) return ask(std::string(*present_.unanswered));
    Transcript next = present_;
    while (!next.messages.empty() && next.messages.back().at("role") != "user") {
      next.messages.erase(next.messages.size() - 1);
    }
    if (next.messages.empty()) throw InputError("there is no message to answer again");
    if (answer(next, ++retries_)) {
      replace(std::move(next));
    } else {
      tell_user("Stopped before the reply, so nothing has changed.");
    }
  }

  // Adds the reply, unless it is stopped before it begins.
  bool answer(Transcript& transcript, int64_t attempt) {
    std::optional<Json> reply = responder_.reply(transcript.messages, transcript.first_seen,
                                                 attempt, [&] { return reader_.has_interrupt(); });
    reader_.take_interrupts();
    if (!reply) return false;
    transcript.messages.push_back(std::move(*reply));
    transcript.unanswered.reset();
    return true;
  }

  void reset() {
    const bool had_turns = present_.count_turns() > 0;
    replace(blank_);
    if (reader_.is_interactive()) {
      tell_user(had_turns ? "Started over. /undo brings the conversation back." : "Started over.");
    }
  }

  void replace(Transcript next) {
    if (present_.count_turns() > 0) replaced_.push_back(std::move(present_));
    present_ = std::move(next);
  }

  // They go round, so that this loses none either.
  void undo() {
    failure_lead_ = "not undone";
    if (replaced_.empty()) throw InputError("no /retry, /load or /reset has replaced anything");
    if (present_.count_turns() > 0) replaced_.push_front(std::move(present_));
    present_ = std::move(replaced_.back());
    replaced_.pop_back();
    tell_user(fmt::format("Back at {}.", counted(present_.count_turns(), "message")));
    show_last_turn();
  }

  void save(const std::filesystem::path& path) {
    if (present_.count_turns() == 0) throw InputError("the conversation has no messages yet");
    const std::optional<size_t> found = digest_in_file(path);
    const size_t own = conversation_digest(present_.messages);
    if (found && found != own && !present_.stored_digests.contains(*found)) {
      const std::string question = path.string() + " holds something else. Replace it?";
      if (!reader_.confirm(inert_text(question))) {
        throw InputError("{} holds something else, and stays as it is", path.string());
      }
    }
    save_conversation(path, present_.messages);
    present_.stored_digests.insert(own);
    tell_user(
        fmt::format("Saved {} in {}", counted(present_.count_turns(), "message"), path.string()));
  }

  void load(const std::filesystem::path& path) {
    Transcript next;
    next.messages = load_conversation(path);
    next.stored_digests.insert(conversation_digest(next.messages));
    if (next.messages.front().at("role") != "system" && !blank_.messages.empty()) {
      next.messages.insert(next.messages.begin(), blank_.messages.front());
    }
    responder_.check(next.messages);
    const bool offers_undo = present_.count_turns() > 0 && reader_.is_interactive();
    replace(std::move(next));
    tell_user(fmt::format("Loaded {} from {}{}", counted(present_.count_turns(), "message"),
                          path.string(), offers_undo ? ". /undo goes back" : ""));
    show_last_turn();
  }

  void show_last_turn() const {
    if (!reader_.is_interactive()) return;
    std::string shown;
    for (const Json& message : present_.messages) {
      const auto& text = message.at("content").get_ref<const std::string&>();
      if (message.at("role") == "user") shown = "\nYou: " + text;
      if (message.at("role") == "assistant") shown += "\n" + text;
    }
    tell_user(shown);
  }

  LineReader& reader_;
  const Responder& responder_;
  Transcript blank_;
  Transcript present_;
  // The latest last.
  std::deque<Transcript> replaced_;
  int64_t retries_ = 0;
  // What an error means for the line that is being carried out.
  std::string_view failure_lead_;
};

}  // namespace

void run_chat_session(LineReader& reader, const Responder& responder,
                      const std::optional<std::string>& system) {
  ChatSession(reader, responder, system).run();
}

}  // namespace shardlm
