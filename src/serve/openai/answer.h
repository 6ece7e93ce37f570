// Turns what the engine reports of a request's choices into its response, whole or streamed.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "infer/request.h"
#include "serve/http/exchange.h"
#include "serve/openai/choice.h"
#include "serve/openai/requests.h"
#include "serve/work_queue.h"

namespace shardlm::openai {

// In a response that is not streamed, since all of it is held in memory.
constexpr int64_t max_whole_logprobs = int64_t{1} << 20;

struct AnswerPlan {
  Route route = Route::chat;
  std::string model;
  // Those of one prompt are together.
  std::vector<std::unique_ptr<ChoiceWriter>> choices;
  size_t choices_per_prompt = 1;
  // Of each prompt once.
  int64_t prompt_tokens = 0;
  bool has_logprobs = false;
  bool stream = false;
  bool stream_usage = false;
};

// The listener only posts to `writer`, which has one thread, so that no step waits for JSON.
Listener answer_with(AnswerPlan plan, std::shared_ptr<http::Exchange> exchange, WorkQueue& writer);

}  // namespace shardlm::openai
