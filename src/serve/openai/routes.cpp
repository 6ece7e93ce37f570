#include "serve/openai/routes.h"

#include <array>
#include <nlohmann/json.hpp>

#include "serve/backend.h"
#include "serve/openai/embeddings.h"
#include "serve/openai/requests.h"
#include "serve/openai/responses.h"

namespace shardlm::serve::openai {
namespace {

void generate(const RouteCall& call, const ReplyRequest& asked) {
  const Model& model = call.backend.find_model(asked.request.model);
  call.backend.generate(call, asked.request, asked.stream,
                        writer_for(asked, model.name, model.tokenizer));
}

void answer_chat(const RouteCall& call) {
  generate(call, read_chat_request(call.body));
}

void answer_completion(const RouteCall& call) {
  generate(call, read_completion_request(call.body));
}

Json describe_model(const Backend& backend, const Model& model) {
  Json description{{"id", model.name},
                   {"object", "model"},
                   {"created", backend.started_s},
                   {"owned_by", "shardlm"},
                   {"max_model_len", backend.engine.info().context}};
  if (model.adapter > 0) description["parent"] = backend.models.front().name;
  return description;
}

void answer_models(const RouteCall& call) {
  Json list = Json::array();
  for (const Model& model : call.backend.models) {
    list.push_back(describe_model(call.backend, model));
  }
  call.respond({{"object", "list"}, {"data", list}});
}

void answer_model(const RouteCall& call) {
  call.respond(describe_model(call.backend, call.backend.find_model(call.name)));
}

void answer_tokenize(const RouteCall& call) {
  const TokenizeRequest asked = read_tokenize_request(call.body);
  const auto ids =
      call.backend.find_model(asked.model).service.tokenize(asked.input, asked.add_special_tokens);
  const int64_t context = call.backend.engine.info().context;
  call.respond({{"count", ids.size()}, {"max_model_len", context}, {"tokens", ids}});
}

void answer_detokenize(const RouteCall& call) {
  const DetokenizeRequest asked = read_detokenize_request(call.body);
  call.respond({{"prompt", call.backend.find_model(asked.model).service.detokenize(asked.tokens)}});
}

void answer_tokenizer_info(const RouteCall& call) {
  const Model& base = call.backend.models.front();
  Json info{{"bos_token", nullptr}, {"eos_token", nullptr}, {"pad_token", nullptr}};
  for (const auto& [name, token] : base.tokenizer_settings.named_tokens.items())
    info[name] = token.at("content");
  info["chat_template"] = base.chat_template ? Json(*base.chat_template) : Json();
  call.respond(info);
}

constexpr auto routes = std::to_array<Route>({
    {"POST", "/v1/chat/completions", answer_chat, /*generates=*/true},
    {"POST", "/v1/completions", answer_completion, /*generates=*/true},
    {"POST", "/v1/embeddings", answer_embeddings, /*generates=*/true},
    {"GET", "/v1/models", answer_models},
    {"GET", "/v1/models/NAME", answer_model},
    {"POST", "/tokenize", answer_tokenize},
    {"POST", "/detokenize", answer_detokenize},
    {"GET", "/tokenizer_info", answer_tokenizer_info},
});

}  // namespace

Protocol protocol() {
  return {routes, error_body};
}

}  // namespace shardlm::serve::openai
