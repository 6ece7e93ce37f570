// The chat service: a request becomes a prompt and work for a Generator, and its tokens become
// events. It has no threads, and knows no protocol. serve/backend.h runs it for a server.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "serve/chat/reply.h"
#include "serve/chat/request.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm::chat {

// A request that has been checked and tokenized.
struct Job {
  // Each choice of each prompt, those of one prompt together.
  std::vector<shardlm::Request> requests;
  std::shared_ptr<const ReplyForm> form;
  std::shared_ptr<Reply> reply;
};

// Safe to use from several threads. A bad request throws Error, or another InputError.
class Service {
 public:
  // `context` is the most tokens of a prompt and its reply.
  Service(const TextFiles& files, Tokenizer tokenizer, int64_t vocabulary, int64_t context);

  // A grammar may take a second, and is needed only if the job's form says so.
  Job prepare(const Request& request) const;
  void compile_grammar(Job& job) const;

  ChatPrompt render(const Conversation& conversation) const;
  // Of any length, so not held to the context.
  std::vector<int32_t> tokenize(const std::variant<std::string, Conversation>& input,
                                bool add_special_tokens) const;
  std::string detokenize(std::span<const int32_t> ids) const;

 private:
  Job prepare(const Conversation& conversation, const ReplyOptions& options) const;
  Job prepare(const RawPrompts& raw, const ReplyOptions& options) const;
  // With no prompt or grammar yet.
  shardlm::Request request_for(const ReplyOptions& options, ReplyForm form) const;

  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens, const char* field,
                              bool needs_reply, std::span<const uint32_t> literal = {}) const;
  void check_fits(std::span<const int32_t> prompt, const char* field, bool needs_reply) const;
  void check_ids(std::span<const int32_t> ids, const char* field) const;

  Tokenizer tokenizer_;
  int64_t vocabulary_;
  int64_t context_;
  ReplyDefaults config_;
  std::optional<ChatFormat> chat_format_;
  GrammarCompiler grammars_;
};

}  // namespace shardlm::chat
