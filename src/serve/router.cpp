#include "serve/router.h"

#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <nlohmann/json.hpp>
#include <utility>

#include "formats/json/json_object.h"
#include "serve/backend.h"
#include "serve/page/page.h"

namespace shardlm::serve {
namespace {

void answer_health(const RouteCall& call) {
  if (call.backend.engine.is_draining()) throw Unavailable("the server is shutting down");
  Json health{{"status", "ok"}};
  // Still 200: it takes requests, and a restart by whoever is asking would lose those.
  if (const std::optional<RecoveryStatus> recovery = call.backend.engine.runner().recovery()) {
    if (recovery->is_recovering) health["status"] = "recovering";
    health["ranks"] = recovery->hosts.size();
    health["full_ranks"] = recovery->full_ranks;
  }
  call.respond(health);
}

Json recovery_json(const RecoveryStatus& status) {
  Json missing = Json::array();
  for (const auto& [rank, host, is_left_out] : status.missing) {
    missing.push_back({{"rank", rank}, {"host", host}, {"left_out", is_left_out}});
  }
  Json events = Json::array();
  for (const auto& [time_s, text] : status.events) {
    events.push_back({{"time", time_s}, {"text", text}});
  }
  return {{"state", status.is_recovering ? "recovering" : "ready"},
          {"ranks", status.hosts.size()},
          {"full_ranks", status.full_ranks},
          {"min_ranks", status.min_ranks},
          {"recoveries", status.recoveries},
          {"returns", status.returns},
          {"hosts", status.hosts},
          {"missing", missing},
          {"events", events}};
}

void answer_metrics(const RouteCall& call) {
  call.exchange->respond({.content_type = "text/plain; version=0.0.4; charset=utf-8",
                          .body = call.backend.engine.metrics()});
}

void answer_ranks(const RouteCall& call) {
  const auto pair_of = [](Range range) { return Json::array({range.begin, range.end}); };
  const Runner& runner = call.backend.engine.runner();
  const std::optional<RecoveryStatus> recovery = runner.recovery();
  const EngineInfo& info = runner.info();
  Json ranks = Json::array();
  for (const RankShard& rank : runner.shards()) {
    ranks.push_back({{"layers", pair_of(rank.layers)},
                     {"query_heads", pair_of(rank.query_heads)},
                     {"kv_heads", pair_of(rank.kv_heads)},
                     {"mlp_rows", pair_of(rank.mlp_rows)},
                     {"vocabulary_rows", pair_of(rank.vocabulary_rows)},
                     {"weights_bytes", rank.weights_bytes},
                     {"kv_cache_bytes", rank.kv_cache_bytes}});
  }
  Json answer{{"model", call.backend.models.front().name},
              {"layers", info.layers},
              {"context", info.context},
              {"weights", info.weights},
              {"device", info.device},
              {"ranks", ranks}};
  if (recovery) answer["recovery"] = recovery_json(*recovery);
  call.respond(answer);
}

constexpr std::string_view health_path = "/health";

constexpr auto own_routes = std::to_array<Route>({
    {"GET", health_path, answer_health},
    {"GET", "/metrics", answer_metrics},
    {"GET", "/ranks", answer_ranks},
});

// What stands for the route's NAME in the path, if the path is that route's.
std::optional<std::string_view> name_in(std::string_view path, const Route& route) {
  constexpr std::string_view any = "NAME";
  if (!route.path.ends_with(any)) return path == route.path ? std::optional("") : std::nullopt;
  const std::string_view prefix = route.path.substr(0, route.path.size() - any.size());
  return path.starts_with(prefix) ? std::optional(path.substr(prefix.size())) : std::nullopt;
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

std::vector<std::string_view> generating_paths(std::span<const Protocol> protocols) {
  std::vector<std::string_view> paths;
  for (const Protocol& protocol : protocols) {
    for (const Route& route : protocol.routes) {
      if (route.generates) paths.push_back(route.path);
    }
  }
  return paths;
}

}  // namespace

Router::Router(std::vector<Protocol> protocols, http::Access access, LogWriter& log)
    : protocols_(std::move(protocols)), access_(std::move(access)), log_(log) {
  protocols_.push_back({own_routes, protocols_.front().error_body});
}

void Router::open(Backend& backend, SizedQueues& readers) {
  readers_ = &readers;
  backend_ = &backend;
}

Router::Match Router::find(std::string_view path) const {
  for (const Protocol& protocol : protocols_) {
    for (const Route& route : protocol.routes) {
      if (name_in(path, route)) return {protocol, &route};
    }
  }
  for (const Protocol& protocol : protocols_) {
    const auto is_above = [&](const Route& route) {
      return path.starts_with(std::string(route.path) + '/');
    };
    if (std::ranges::any_of(protocol.routes, is_above)) return {protocol, nullptr};
  }
  return {protocols_.front(), nullptr};
}

std::optional<http::Response> Router::screen(const http::Request& head) {
  const auto [protocol, route] = find(head.path);
  if (const auto objection = access_.objection(head)) return protocol.refusal(403, *objection);
  if (head.method == "OPTIONS") return http::Response{};

  const std::optional<PageAsset> asset = find_page_asset(head.path);
  if (route == nullptr && !asset) {
    return protocol.refusal(
        404, fmt::format("there is no route {}; replies come from {}", printable(head.path),
                         fmt::join(generating_paths(protocols_), ", ")));
  }
  if (const std::string_view method = asset ? "GET" : route->method; method != head.method) {
    http::Response response =
        protocol.refusal(405, fmt::format("{} takes {}", printable(head.path), method));
    response.headers.emplace_back("Allow", method);
    return response;
  }

  if (asset) return page_response(*asset);
  if (head.path != health_path && !access_.is_authorized(head)) {
    return protocol.refusal(
        401,
        "the API key is missing or wrong; send it as Authorization: Bearer KEY, or x-api-key: KEY");
  }
  if (backend_ == nullptr) {
    return protocol.refusal(503, "the model is still loading; try again shortly");
  }
  return std::nullopt;
}

void Router::handle(http::Request request, std::shared_ptr<http::Exchange> exchange) {
  const Match match = find(request.path);
  const size_t bytes = request.body.size();
  auto task = [&backend = *backend_, match, request = std::move(request),
               exchange = std::move(exchange)] {
    if (exchange->closed()) return;
    try {
      match.route->answer({backend, match.protocol, request.body,
                           percent_decoded(*name_in(request.path, *match.route)), exchange});
    } catch (const std::exception& error) {
      exchange->respond(match.protocol.refusal(error));
    }
  };
  if (match.route->method == "GET") {
    task();
  } else {
    readers_->post(bytes, std::move(task));
  }
}

void Router::record(const http::Outcome& outcome) {
  // A client may put any text in a path or a method, so only known ones are recorded.
  const Route* route = find(outcome.path).route;
  std::string_view path = route != nullptr ? route->path : "unknown";
  if (find_page_asset(outcome.path)) path = outcome.path;
  std::string_view method = outcome.method;
  if (method != "GET" && method != "POST" && method != "OPTIONS") method = "-";

  const bool generates = route != nullptr && route->generates;
  std::string tokens;
  if (generates) {
    const http::Usage usage = outcome.usage.value_or(http::Usage{});
    tokens = fmt::format(" prompt_tokens={} cached_tokens={} completion_tokens={}",
                         usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens);
  }
  log_.add(fmt::format("{:%FT%T}Z {} {} {}{} time={:.1f}ms",
                       std::chrono::floor<std::chrono::seconds>(std::chrono::system_clock::now()),
                       method, path, outcome.status, tokens, 1000 * outcome.seconds));
  if (const Backend* backend = backend_) {
    const bool is_refusal = outcome.status >= 400 && outcome.status < http::hung_up_status;
    backend->engine.count_response(path, outcome.status, generates && is_refusal && !outcome.usage);
  }
}

http::Headers Router::common_headers(const http::Request& head) const {
  http::Headers headers = access_.cross_origin_headers(head);
  headers.emplace_back("Cache-Control", "no-store");
  headers.emplace_back("X-Content-Type-Options", "nosniff");
  return headers;
}

http::Response Router::refusal(std::string_view path, int status,
                               const std::string& message) const {
  return find(path).protocol.refusal(status, message);
}

}  // namespace shardlm::serve
