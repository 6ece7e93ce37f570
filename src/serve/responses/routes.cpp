#include "serve/responses/routes.h"

#include <array>
#include <nlohmann/json.hpp>

#include "serve/backend.h"
#include "serve/openai/responses.h"
#include "serve/responses/request.h"
#include "serve/responses/writer.h"

namespace shardlm::serve::responses {
namespace {

void answer_create(const RouteCall& call) {
  Backend& backend = call.backend;
  ResponseRequest asked = read_request(call.body, backend.stored_responses);
  const std::string& model = backend.find_model(asked.request.model).name;
  backend.generate(call, asked.request, asked.stream,
                   writer_for(asked, model, backend.stored_responses));
}

void answer_input_tokens(const RouteCall& call) {
  const chat::Request request = read_request(call.body, call.backend.stored_responses).request;
  call.respond(
      {{"object", "response.input_tokens"}, {"input_tokens", call.backend.count_tokens(request)}});
}

// A GET has no place for a salt, so a response that was made with one stays hidden.
void answer_retrieve(const RouteCall& call) {
  if (const auto stored = call.backend.stored_responses.find(call.name, /*cache_salt=*/"")) {
    call.exchange->respond({.content_type = "application/json", .body = stored->body});
    return;
  }
  call.exchange->respond(call.protocol.refusal(
      404, fmt::format(R"(the response "{}" is not found: it was not stored, has made room for )"
                       "newer ones, or has a cache_salt",
                       printable(call.name))));
}

// The chat service names the field at fault as Chat Completions does.
Json error_body(int status, const chat::Error& error) {
  Json body = openai::error_body(status, error);
  Json& details = body["error"];
  if (error.field() == "messages") details["param"] = "input";
  if (error.field() == "reasoning_effort") details["param"] = "reasoning.effort";
  if (error.kind() == chat::ErrorKind::other) {
    if (error.field() == "previous_response_id") details["code"] = "previous_response_not_found";
    if (status == 404) details["code"] = "not_found";
  }
  return body;
}

constexpr auto routes = std::to_array<Route>({
    {"POST", "/v1/responses", answer_create, /*generates=*/true},
    {"POST", "/v1/responses/input_tokens", answer_input_tokens},
    {"GET", "/v1/responses/NAME", answer_retrieve},
});

}  // namespace

Protocol protocol() {
  return {routes, error_body};
}

}  // namespace shardlm::serve::responses
