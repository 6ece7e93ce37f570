#include "serve/openai/error.h"

#include <nlohmann/json.hpp>

#include "serve/engine.h"

namespace shardlm::openai {
namespace {

Json text_or_null(const std::string& text) {
  return text.empty() ? Json() : Json(text);
}

}  // namespace

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

http::Response json_response(const Json& body) {
  return {.content_type = "application/json", .body = json_text(body)};
}

http::Response error_response(const std::string& message, const Fault& fault) {
  const Json error{{"message", message},
                   {"type", fault.status < 500 ? "invalid_request_error" : "server_error"},
                   {"param", text_or_null(fault.param)},
                   {"code", text_or_null(fault.code)}};
  http::Response response = json_response({{"error", error}});
  response.status = fault.status;
  if (fault.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (fault.status == 503) response.headers.emplace_back("Retry-After", "1");
  return response;
}

http::Response error_response(const std::exception& error) {
  Fault fault{.status = 500};
  if (const auto* refusal = dynamic_cast<const RequestError*>(&error)) {
    fault = refusal->fault();
  } else if (dynamic_cast<const InputError*>(&error) != nullptr) {
    fault.status = 400;
  } else if (dynamic_cast<const Unavailable*>(&error) != nullptr) {
    fault.status = 503;
  }
  return error_response(error.what(), fault);
}

}  // namespace shardlm::openai
