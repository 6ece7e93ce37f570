// What each of the API's routes does with a model that is ready.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/generation_config.h"
#include "serve/engine.h"
#include "serve/http/exchange.h"
#include "serve/openai/answer.h"
#include "serve/openai/requests.h"
#include "serve/server.h"
#include "text/chat_format.h"
#include "text/grammar.h"

namespace shardlm::openai {

// Safe to use from several threads. A bad request throws InputError.
class Service {
 public:
  Service(Engine& engine, ServedModel model, WorkQueue& writer);

  // These may take a while, and the first two answer later still.
  void chat(std::string_view body, const std::shared_ptr<http::Exchange>& exchange) const;
  void complete(std::string_view body, const std::shared_ptr<http::Exchange>& exchange) const;
  void tokenize(std::string_view body, const std::shared_ptr<http::Exchange>& exchange) const;
  void detokenize(std::string_view body, const std::shared_ptr<http::Exchange>& exchange) const;

  http::Response model(std::string_view name) const;
  http::Response models() const;
  http::Response tokenizer_info() const { return tokenizer_info_; }
  http::Response ranks() const;
  http::Response health() const;
  http::Response metrics() const;

 private:
  void check_name(std::string_view name) const;
  Json describe_model() const;

  ChatPrompt render(const Conversation& conversation) const;
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens,
                              const char* field) const;
  void check_fits(std::span<const int32_t> prompt, const char* field) const;

  // With no prompt yet.
  Request request_for(const ReplyOptions& options, const ReplyForm& form) const;
  AnswerPlan plan_for(Route route, const ReplyOptions& options) const;
  void submit(std::vector<Request> requests, AnswerPlan plan,
              const std::shared_ptr<http::Exchange>& exchange) const;

  Engine& engine_;
  ServedModel model_;
  WorkQueue& writer_;
  GenerationConfig config_;
  std::optional<ChatFormat> chat_format_;
  GrammarCompiler grammars_;
  http::Response tokenizer_info_;
  int64_t created_s_;
};

}  // namespace shardlm::openai
