#include "launch/recovery/rank_link.h"

namespace shardlm {

Message history_message(const JobHistory& history) {
  std::vector<std::string> fields{std::to_string(history.full_ranks)};
  for (const bool flag : {history.was_ready, history.has_files, history.is_regroup}) {
    fields.emplace_back(flag ? "1" : "");
  }
  for (const int place : history.places) {
    fields.push_back(std::to_string(place));
  }
  for (const auto& [key, value] : history.remembered) {
    fields.insert(fields.end(), {key, value});
  }
  return {Message::Kind::history, static_cast<int>(history.places.size()), join_fields(fields)};
}

JobHistory history_in(const Message& message) {
  const std::vector<std::string> fields = split_fields(message.text);
  JobHistory history{.full_ranks = std::stoi(fields.at(0)),
                     .was_ready = !fields.at(1).empty(),
                     .has_files = !fields.at(2).empty(),
                     .is_regroup = !fields.at(3).empty()};
  size_t next = 4;
  while (std::ssize(history.places) < message.number) {
    history.places.push_back(std::stoi(fields.at(next++)));
  }
  for (; next < fields.size(); next += 2) {
    history.remembered[fields.at(next)] = fields.at(next + 1);
  }
  return history;
}

}  // namespace shardlm
