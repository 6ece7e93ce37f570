// What each of the API's routes does with a model that is ready.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "serve/engine.h"
#include "serve/http/exchange.h"
#include "serve/openai/answer.h"
#include "serve/openai/requests.h"
#include "serve/server.h"
#include "text/chat/chat_format.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm::openai {

// Safe to use from several threads. A bad request throws InputError.
class Service {
 public:
  Service(Engine& engine, ServedModel model);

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

  Engine& engine() const { return engine_; }

 private:
  void check_name(std::string_view name) const;
  Json describe_model() const;

  ChatPrompt render(const Conversation& conversation) const;
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens, const char* field,
                              bool needs_reply, std::span<const uint32_t> literal = {}) const;
  void check_fits(std::span<const int32_t> prompt, const char* field, bool needs_reply) const;

  // With no prompt or grammar yet.
  Request request_for(const ReplyOptions& options, ReplyForm form) const;
  AnswerPlan plan_for(Route route, const ReplyOptions& options) const;
  // The requests have one form. If that needs a grammar, they are submitted once it is compiled.
  void start(std::vector<Request> requests, AnswerPlan plan,
             const std::shared_ptr<http::Exchange>& exchange) const;
  void submit(std::vector<Request> requests, AnswerPlan plan,
              const std::shared_ptr<http::Exchange>& exchange) const;

  Engine& engine_;
  ServedModel model_;
  ReplyDefaults config_;
  std::optional<ChatFormat> chat_format_;
  GrammarCompiler grammars_;
  http::Response tokenizer_info_;
  int64_t created_s_;
  // Log-probabilities are a hundred times the JSON, so replies without them do not wait for those.
  mutable WorkQueue writer_{1};
  mutable WorkQueue logprob_writer_{1};
  // Its tasks use all the rest, so it is the first to end.
  mutable SizedQueues compilers_;
};

}  // namespace shardlm::openai
