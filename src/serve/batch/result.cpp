#include "serve/batch/result.h"

#include <nlohmann/json.hpp>

namespace shardlm::batch {
namespace {

Json reply_members(const Task& task, const Completion& completion, const ReplyParts& parts,
                   bool has_ids) {
  Json members = Json::object();
  if (has_ids) {
    members["prompt_ids"] = task.request.prompt;
    members["token_ids"] = completion.tokens;
    members["logprobs"] = completion.logprobs;
  }
  members["text"] = parts.text;
  if (!parts.thought.empty()) members["reasoning_content"] = parts.thought;
  members["finish_reason"] = completion.finish_reason == FinishReason::stop ? "stop" : "length";
  return members;
}

std::string line_with_id(std::string start, const Task& task, const Json& members) {
  if (!task.id.empty()) start += fmt::format(R"("id":{},)", task.id);
  // An error may quote bytes that are no UTF-8.
  return start + members.dump(-1, ' ', false, Json::error_handler_t::replace).substr(1) + '\n';
}

}  // namespace

ReplyReader::ReplyReader(const Tokenizer& tokenizer, const Task& task) : reply_(tokenizer) {
  reply_.add_choice(task.request, task.reading);
}

std::vector<chat::Event> ReplyReader::push(std::string_view text) {
  return reply_.add_token(0, {}, text).events;
}

std::vector<chat::Event> ReplyReader::finish(const Completion& completion) {
  return reply_.finish(0, completion).events;
}

ReplyParts split_reply(const std::optional<Tokenizer>& tokenizer, const Task& task,
                       const Completion& completion) {
  ReplyParts parts;
  if (!tokenizer || !task.error.empty()) return parts;
  ReplyReader reader(*tokenizer, task);
  for (const auto& events : {reader.push(completion.text), reader.finish(completion)}) {
    for (const chat::Event& event : events)
      (event.kind == ReplyPiece::Kind::reasoning ? parts.thought : parts.text) += event.text;
  }
  return parts;
}

std::string printed_result(const Task& task, const Completion& completion,
                           const ReplyParts& parts) {
  Json members = reply_members(task, completion, parts, /*has_ids=*/true);
  members["drafted"] = completion.drafted;
  members["accepted"] = completion.accepted;
  return line_with_id("{", task, members);
}

std::string job_result(const Task& task, const Completion& completion, const ReplyParts& parts,
                       Fingerprint job, bool has_ids) {
  Json members = task.error.empty()
                     ? reply_members(task, completion, parts, has_ids || task.wants_logprobs)
                     : Json{{"error", task.error}};
  job.line = static_cast<uint32_t>(task.checksum);
  members["fingerprint"] = job.text();
  return line_with_id(fmt::format("{}{},", job_result_start, task.line), task, members);
}

}  // namespace shardlm::batch
