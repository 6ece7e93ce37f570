#include "serve/openai/embeddings.h"

#include <openssl/evp.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "serve/backend.h"
#include "serve/request_fields.h"

namespace shardlm::serve::openai {
namespace {

std::vector<int32_t> tokenize_input(const Model& model, const EmbeddingRecipe& recipe,
                                    const std::string& text) {
  if (!recipe.uses_chat_template)
    return model.service.tokenize(recipe.prompt + text, /*add_special_tokens=*/true);
  Json messages = Json::array();
  if (!recipe.prompt.empty()) messages.push_back({{"role", "system"}, {"content", recipe.prompt}});
  messages.push_back({{"role", "user"}, {"content", text}});
  chat::Conversation conversation;
  conversation.inputs.messages = &messages;
  conversation.inputs.add_generation_prompt = false;
  return model.service.tokenize(conversation, /*add_special_tokens=*/false);
}

// To cut one that is too long would give the vector of another text.
Request request_for(const Model& model, const EmbeddingRecipe& recipe, const EngineInfo& engine,
                    const chat::Prompt& input) {
  Request request{.max_tokens = 0, .poolings = recipe.poolings};
  request.owner.adapter = model.adapter;
  const auto* text = std::get_if<std::string>(&input);
  request.prompt = text != nullptr ? tokenize_input(model, recipe, *text)
                                   : std::get<std::vector<int32_t>>(input);
  const int64_t most = std::min(engine.context, recipe.max_tokens.value_or(engine.context));
  if (std::ssize(request.prompt) > most) {
    throw chat::Error(
        fmt::format(
            "this model's maximum context length is {} tokens, but it has {}; send it in parts",
            most, request.prompt.size()),
        chat::ErrorKind::context_too_short);
  }
  check_request(request, engine.vocabulary, engine.context);
  return request;
}

void shorten(std::vector<float>& vector, int64_t dimensions, bool normalizes) {
  vector.resize(dimensions);
  if (!normalizes) return;
  double squares = 0;
  for (const double element : vector) {
    squares += element * element;
  }
  const double length = std::max(std::sqrt(squares), 1e-12);
  for (float& element : vector) {
    element = static_cast<float>(element / length);
  }
}

std::string base64_of(std::span<const float> vector) {
  std::string text(4 * divide_up(static_cast<int64_t>(vector.size_bytes()), 3), '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                  reinterpret_cast<const unsigned char*>(vector.data()),
                  static_cast<int>(vector.size_bytes()));
  return text;
}

}  // namespace

EmbeddingRequest read_embedding_request(std::string_view bytes) {
  const auto json = read_body(bytes);
  const Field body(*json);
  EmbeddingRequest request;
  request.model = read_model(body);
  request.inputs = read_prompts(body["input"], Engine::max_open_requests);
  request.dimensions = body["dimensions"].integer({1, unbounded});
  request.cache_salt = read_common_options(body).cache_salt;
  request.wants_base64 = body["encoding_format"].one_of({"float", "base64"}) == "base64";
  if (std::ranges::count(request.inputs, chat::Prompt("")) > 0)
    body["input"].refuse("has an empty text");
  return request;
}

void answer_embeddings(const RouteCall& call) {
  const EmbeddingRequest asked = read_embedding_request(call.body);
  const Model& model = call.backend.find_model(asked.model);
  if (!model.embedding) {
    throw chat::Error(fmt::format("{} was not trained to embed: its files state no pooling, as a "
                                  "{} would. Serve a model such as Qwen/Qwen3-Embedding-0.6B",
                                  model.name, sentence_modules_name),
                      chat::ErrorKind::unsupported, "model");
  }
  const EmbeddingRecipe& recipe = *model.embedding;
  const EngineInfo& engine = call.backend.engine.info();
  const int64_t width = std::ssize(recipe.poolings) * engine.hidden;
  if (asked.dimensions > width) {
    throw chat::Error(
        fmt::format("dimensions is {}, but this model's vectors have {}", *asked.dimensions, width),
        chat::ErrorKind::invalid_value, "dimensions");
  }
  const int64_t dimensions =
      std::min(width, asked.dimensions.value_or(recipe.dimensions.value_or(width)));

  std::vector<Request> requests;
  size_t tokens = 0;
  for (const chat::Prompt& input : asked.inputs) {
    try {
      requests.push_back(request_for(model, recipe, engine, input));
    } catch (const InputError& error) {
      const auto* known = dynamic_cast<const chat::Error*>(&error);
      throw chat::Error(fmt::format("input[{}]: {}", requests.size(), error.what()),
                        known != nullptr ? known->kind() : chat::ErrorKind::invalid_value, "input");
    }
    requests.back().owner.cache_salt = asked.cache_salt;
    tokens += requests.back().prompt.size();
  }
  call.backend.embed(
      call, std::move(requests),
      [=, &model, normalizes = recipe.normalizes,
       wants_base64 = asked.wants_base64](Backend::Vectors vectors) {
        Json body{{"object", "list"},
                  {"model", model.name},
                  {"usage", {{"prompt_tokens", tokens}, {"total_tokens", tokens}}}};
        Json& data = body["data"];
        for (std::vector<float>& vector : vectors) {
          shorten(vector, dimensions, normalizes);
          Json& item = data.emplace_back(Json{{"object", "embedding"}, {"index", data.size()}});
          item["embedding"] = wants_base64 ? Json(base64_of(vector)) : Json(vector);
        }
        return body;
      });
}

}  // namespace shardlm::serve::openai
