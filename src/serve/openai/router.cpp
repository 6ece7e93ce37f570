#include "serve/openai/router.h"

#include <fmt/chrono.h>
#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>

#include "formats/json/json_object.h"
#include "serve/openai/error.h"
#include "serve/openai/service.h"
#include "serve/page/page.h"

namespace shardlm::openai {
namespace {

struct GetRoute {
  std::string_view path;
  http::Response (Service::*answer)() const;
};

struct PostRoute {
  std::string_view path;
  void (Service::*answer)(std::string_view, const std::shared_ptr<http::Exchange>&) const;
};

constexpr std::string_view health_path = "/health";

constexpr auto get_routes = std::to_array<GetRoute>({
    {health_path, &Service::health},
    {"/v1/models", &Service::models},
    {"/tokenizer_info", &Service::tokenizer_info},
    {"/ranks", &Service::ranks},
    {"/metrics", &Service::metrics},
});

constexpr auto post_routes = std::to_array<PostRoute>({
    {"/v1/chat/completions", &Service::chat},
    {"/v1/completions", &Service::complete},
    {"/tokenize", &Service::tokenize},
    {"/detokenize", &Service::detokenize},
});

constexpr std::string_view model_prefix = "/v1/models/";

template <class Entry, size_t count>
const Entry* find_route(const std::array<Entry, count>& routes, std::string_view path) {
  const auto* const found = std::ranges::find(routes, path, &Entry::path);
  return found == routes.end() ? nullptr : found;
}

// Empty if there is no such route.
std::string_view method_of(std::string_view path) {
  if (find_route(post_routes, path) != nullptr) return "POST";
  const bool known = find_route(get_routes, path) != nullptr || path.starts_with(model_prefix) ||
                     find_page_asset(path);
  return known ? "GET" : "";
}

// A client may put any text in a path or a method, so only known ones are recorded.
std::string_view recorded_route(std::string_view path) {
  if (path.starts_with(model_prefix)) return "/v1/models/NAME";
  return method_of(path).empty() ? "unknown" : path;
}

std::string_view recorded_method(std::string_view method) {
  return method == "GET" || method == "POST" || method == "OPTIONS" ? method : "-";
}

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t index = 0; index < text.size(); ++index) {
    unsigned char byte = text[index];
    if (byte == '%' && index + 2 < text.size()) {
      const char* const digits = text.data() + index + 1;
      index += std::from_chars(digits, digits + 2, byte, 16).ptr - digits;
    }
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

http::Response page_response(const PageAsset& asset) {
  return {.content_type = std::string(asset.content_type),
          .body = std::string(asset.body),
          .headers = {{"Content-Security-Policy", std::string(page_security_policy)},
                      {"Referrer-Policy", "same-origin"}}};
}

http::Response answer_get(const Service& service, std::string_view path) {
  if (const GetRoute* route = find_route(get_routes, path)) return (service.*route->answer)();
  return service.model(percent_decoded(path.substr(model_prefix.size())));
}

}  // namespace

void Router::open(const Service& service, SizedQueues& readers) {
  readers_ = &readers;
  service_ = &service;
}

std::optional<http::Response> Router::screen(const http::Request& head) {
  if (const auto objection = access_.objection(head)) {
    return error_response(*objection, {.status = 403});
  }
  if (head.method == "OPTIONS") return http::Response{};

  const std::string_view method = method_of(head.path);
  if (method.empty()) {
    return error_response(fmt::format("there is no route {}; OpenAI's are under /v1: "
                                      "/chat/completions, /completions and /models",
                                      printable(head.path)),
                          {.status = 404, .code = "unknown_url"});
  }
  if (method != head.method) {
    http::Response response =
        refusal(405, fmt::format("{} takes {}", printable(head.path), method));
    response.headers.emplace_back("Allow", method);
    return response;
  }

  if (const auto asset = find_page_asset(head.path)) return page_response(*asset);
  if (head.path != health_path && !access_.is_authorized(head)) {
    return error_response("the API key is missing or wrong; send it as Authorization: Bearer KEY",
                          {.status = 401, .code = "invalid_api_key"});
  }
  if (service_ == nullptr) return refusal(503, "the model is still loading; try again shortly");
  return std::nullopt;
}

void Router::handle(http::Request request, std::shared_ptr<http::Exchange> exchange) {
  const PostRoute* route = find_route(post_routes, request.path);
  const size_t bytes = request.body.size();
  auto task = [&service = *service_, route, request = std::move(request),
               exchange = std::move(exchange)] {
    try {
      if (route == nullptr) {
        exchange->respond(answer_get(service, request.path));
      } else if (!exchange->closed()) {
        (service.*route->answer)(request.body, exchange);
      }
    } catch (const std::exception& error) {
      exchange->respond(error_response(error));
    }
  };
  if (route == nullptr) {
    task();
  } else {
    readers_->post(bytes, std::move(task));
  }
}

void Router::record(const http::Outcome& outcome) {
  const std::string_view route = recorded_route(outcome.path);
  const bool asks_for_reply = route.ends_with("/completions");
  std::string counts;
  if (asks_for_reply) {
    const http::Tally tally = outcome.tally.value_or(http::Tally{});
    counts = fmt::format(" prompt_tokens={} cached_tokens={} completion_tokens={}",
                         tally.prompt_tokens, tally.cached_tokens, tally.completion_tokens);
  }
  log_.add(fmt::format("{:%FT%T}Z {} {} {}{} time={:.1f}ms",
                       std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now()),
                       recorded_method(outcome.method), route, outcome.status, counts,
                       1000 * outcome.seconds));
  if (const Service* service = service_) {
    const bool is_refusal = outcome.status >= 400 && outcome.status < http::hung_up_status;
    service->engine().count_response(route, outcome.status,
                                     asks_for_reply && is_refusal && !outcome.tally);
  }
}

http::Headers Router::common_headers(const http::Request& head) const {
  http::Headers headers = access_.cross_origin_headers(head);
  headers.emplace_back("Cache-Control", "no-store");
  headers.emplace_back("X-Content-Type-Options", "nosniff");
  return headers;
}

http::Response Router::refusal(int status, const std::string& message) const {
  return error_response(message, {.status = status});
}

}  // namespace shardlm::openai
