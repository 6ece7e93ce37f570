#include "serve/anthropic/routes.h"

#include <array>
#include <nlohmann/json.hpp>

#include "serve/anthropic/requests.h"
#include "serve/anthropic/responses.h"
#include "serve/backend.h"

namespace shardlm::serve::anthropic {
namespace {

void answer_message(const RouteCall& call) {
  const MessageRequest asked = read_message_request(call.body);
  Backend& backend = call.backend;
  backend.generate(call, asked.request, asked.stream,
                   writer_for(asked, backend.find_model(asked.request.model).name));
}

void answer_count(const RouteCall& call) {
  const chat::Request asked = read_count_request(call.body);
  call.respond({{"input_tokens", call.backend.count_tokens(asked)}});
}

constexpr auto routes = std::to_array<Route>({
    {"POST", "/v1/messages", answer_message, /*generates=*/true},
    {"POST", "/v1/messages/count_tokens", answer_count},
});

}  // namespace

Protocol protocol() {
  return {routes, error_body};
}

}  // namespace shardlm::serve::anthropic
