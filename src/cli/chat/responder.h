// Answers a conversation in the terminal: fits it into the context, and shows the reply as it
// comes.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>

#include "serve/chat/service.h"

namespace shardlm {

class Responder {
 public:
  Responder(const OpenedModel& model, const Tokenizer& tokenizer, Generator& generator,
            int64_t context, const ReplySettings& settings);

  // Throws InputError if the model's template would not go on from these messages.
  void check(Json messages) const;

  // Returns the assistant's message, or nothing if `should_stop` before it began. An `attempt`
  // above 0 is another sample. The model sees the system messages at the start, and those from
  // `first_seen` on, which moves if they leave too little room. Throws InputError.
  std::optional<Json> reply(const Json& messages, size_t& first_seen, int64_t attempt,
                            const std::function<bool()>& should_stop) const;

 private:
  size_t first_that_fits(const Json& messages, size_t first_seen) const;
  chat::Job prepare(const Json& messages, size_t first_seen, int64_t attempt) const;

  Tokenizer tokenizer_;
  Generator& generator_;
  int64_t context_;
  const ReplySettings& settings_;
  chat::Service service_;
};

}  // namespace shardlm
