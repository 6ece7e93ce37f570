// Turns a prompt, or a line of a file, into a request for a Generator. Unlike chat::Service, it
// writes messages as training does, and token ids need no tokenizer.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "formats/data/text_lines.h"
#include "serve/batch/line.h"
#include "serve/chat/reply.h"
#include "text/chat/chat_writer.h"
#include "text/grammar/grammar.h"

namespace shardlm::batch {

struct Task {
  int64_t line = 0;
  // Among the lines of its run, from 1.
  size_t place = 0;
  // Of the line's number and text.
  uint64_t checksum = 0;
  // As JSON, or empty.
  std::string id;
  // Why the line cannot be run, or else empty.
  std::string error;
  Request request;
  // How a chat::Reply is to read the reply.
  chat::ChoiceSettings reading;
  // Whether a thought is reported apart from the text, rather than in tags.
  bool keeps_thought_apart = false;
  bool wants_logprobs = false;
};

uint64_t checksum_of_line(const TextLine& line);

struct TaskSettings {
  Defaults defaults;
  // For a job that may be resumed: a line with no seed gets one from its checksum, and every
  // thought is kept apart.
  bool is_job = false;
  // What the template's clock shows, if it is not to run.
  std::optional<int64_t> time_s;
};

class TaskMaker {
 public:
  // The model must outlive it.
  TaskMaker(const OpenedModel& model, std::optional<Tokenizer> tokenizer, TaskSettings settings);

  // Throws InputError.
  Task task_for(chat::Prompt prompt);
  // What is wrong with the line is in the task.
  Task task_for(const TextLine& line);

  // A grammar is slow to make, so a task gets its own only here. It may get an error instead.
  void add_grammar(Task& task);

 private:
  struct Templates {
    ChatWriter writer;
    // With no `reasoning` yet.
    ReplyForm form;
    bool may_think = false;
    // For the lines that set the template's variables, or have calls.
    std::optional<ChatFormat> format;
  };

  void prepare(const chat::Request& asked, Task& task);
  // Returns the form of the reply.
  ReplyForm encode(const chat::Conversation& conversation, Request& request);
  ReplyForm encode(const chat::RawPrompts& raw, Request& request) const;
  Tokenizer tokenizer() const;
  Templates& templates();

  const OpenedModel& model_;
  std::optional<Tokenizer> tokenizer_;
  TaskSettings settings_;
  ReplyDefaults config_;
  std::optional<Templates> templates_;
  std::optional<GrammarCompiler> compiler_;
  // Of some schemas, each one's grammar or error.
  std::map<std::string, std::variant<std::shared_ptr<const GrammarMatcher>, std::string>> grammars_;
};

}  // namespace shardlm::batch
