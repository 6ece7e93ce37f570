#include "serve/protocol.h"

#include <nlohmann/json.hpp>

#include "serve/engine.h"

namespace shardlm::serve {
namespace {

http::Response error_response(const Protocol& protocol, int status, const chat::Error& error) {
  http::Response response = json_response(protocol.error_body(status, error));
  response.status = status;
  if (status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

}  // namespace

void RouteCall::respond(const Json& json) const {
  exchange->respond(json_response(json));
}

http::Response Protocol::refusal(int status, const std::string& message) const {
  return error_response(*this, status, chat::Error(message));
}

http::Response Protocol::refusal(const std::exception& error) const {
  if (const auto* known = dynamic_cast<const chat::Error*>(&error)) {
    const bool is_absent = known->kind() == chat::ErrorKind::unknown_model;
    return error_response(*this, is_absent ? 404 : 400, *known);
  }
  if (dynamic_cast<const InputError*>(&error) != nullptr) return refusal(400, error.what());
  return refusal(dynamic_cast<const Unavailable*>(&error) != nullptr ? 503 : 500, error.what());
}

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

http::Response json_response(const Json& body) {
  return {.content_type = "application/json", .body = json_text(body)};
}

}  // namespace shardlm::serve
