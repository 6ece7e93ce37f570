// Reads a task's reply, and writes it as a line of JSON.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "serve/batch/fingerprint.h"
#include "serve/batch/task.h"

namespace shardlm::batch {

// The thought and the content of a reply, as they come.
class ReplyReader {
 public:
  ReplyReader(const Tokenizer& tokenizer, const Task& task);

  std::vector<chat::Event> push(std::string_view text);
  std::vector<chat::Event> finish(const Completion& completion);

 private:
  chat::Reply reply_;
};

struct ReplyParts {
  std::string text;
  std::string thought;
};

// Both are empty if there is no tokenizer.
ReplyParts split_reply(const std::optional<Tokenizer>& tokenizer, const Task& task,
                       const Completion& completion);

// For standard output, with the counts that vary from run to run.
std::string printed_result(const Task& task, const Completion& completion, const ReplyParts& parts);

// Every line of a job's output starts so.
constexpr std::string_view job_result_start = R"({"line":)";

// For a job's output. It has the token ids if `has_ids`, or if the line asks for them.
std::string job_result(const Task& task, const Completion& completion, const ReplyParts& parts,
                       Fingerprint job, bool has_ids);

}  // namespace shardlm::batch
