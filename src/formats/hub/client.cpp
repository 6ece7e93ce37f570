#include "formats/hub/client.h"

#include <algorithm>
#include <charconv>
#include <chrono>
#include <filesystem>
#include <thread>
#include <utility>

#include "base/error.h"
#include "formats/files/characters.h"
#include "formats/hub/cache.h"
#include "formats/json/json_member.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Failure = HttpResponse::Failure;

// Fewer, so that a machine with no network soon hears of it.
constexpr int unanswered_lookup_attempts = 3;
constexpr int lookup_attempts = 6;
// Counted since the last byte arrived.
constexpr int download_attempts = 5;
constexpr int most_asked_waits = 5;
// The hub counts requests over five minutes.
constexpr std::chrono::seconds longest_asked_wait = 10min;

constexpr int unauthorized = 401;
constexpr int forbidden = 403;
constexpr int not_found = 404;
constexpr int request_timeout = 408;
constexpr int too_many_requests = 429;

bool is_success(const HttpResponse& response) {
  return response.failure == Failure::none && response.status < 400;
}

bool may_pass(const HttpResponse& response) {
  if (response.failure != Failure::none) return response.failure != Failure::lasting;
  return response.status == request_timeout || response.status == too_many_requests ||
         response.status >= 500;
}

// The hub states its limit as `RateLimit: "resolvers";r=0;t=55`: the requests that remain, and the
// seconds until there are more.
std::optional<std::chrono::seconds> time_to_new_quota(const HttpResponse& response) {
  std::string limit = response.header("ratelimit");
  std::erase_if(limit, is_white_space);
  constexpr std::string_view used_up = ";r=0;t=";
  const size_t start = limit.find(used_up);
  if (start == std::string::npos) return std::nullopt;
  int seconds = 0;
  std::from_chars(limit.data() + start + used_up.size(), limit.data() + limit.size(), seconds);
  // The time is rounded.
  return std::chrono::seconds(seconds) + 1s;
}

std::optional<std::chrono::seconds> asked_wait(const HttpResponse& response) {
  const bool is_limited = response.status == too_many_requests;
  return std::max(response.retry_after(), is_limited ? time_to_new_quota(response) : std::nullopt);
}

std::string describe_status(const HttpResponse& response) {
  const std::optional<std::chrono::seconds> wait = asked_wait(response);
  return fmt::format("HTTP status {}{}", response.status,
                     wait ? fmt::format(", asking for a wait of {} s", wait->count()) : "");
}

// The hub keeps large files on another host, and describes them in its redirect.
std::string linked_or(const HttpResponse& response, const char* linked, const char* direct) {
  return response.header(response.headers.contains(linked) ? linked : direct);
}

std::optional<RemoteFile> read_description(const HttpResponse& response, const std::string& name) {
  RemoteFile file{.name = name,
                  .commit = response.header("x-repo-commit"),
                  .etag = linked_or(response, "x-linked-etag", "etag"),
                  .bytes = -1};
  if (file.etag.starts_with("W/")) file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const std::string size = linked_or(response, "x-linked-size", "content-length");
  std::from_chars(size.data(), size.data() + size.size(), file.bytes);

  const bool is_file_name = is_inner_path(file.etag) && file.etag.find('/') == std::string::npos;
  if (!is_commit_hash(file.commit) || !is_file_name || file.bytes < 0) return std::nullopt;
  return file;
}

}  // namespace

HubClient::HubClient(HubSettings settings, std::string id,
                     std::function<void(std::string_view)> on_notice)
    : settings_(std::move(settings)), id_(std::move(id)), on_notice_(std::move(on_notice)) {}

Lookup HubClient::look_up(const std::string& revision, const std::string& file, Retries retries) {
  HttpRequest request = request_for(revision, file);
  request.silence_timeout = settings_.lookup_timeout;
  request.final_header = "x-linked-size";

  const HttpResponse response = ask(request, retries, [] {});
  const std::string code = response.header("x-error-code");
  if (response.status == not_found && (code.empty() || code == "EntryNotFound")) {
    return {.is_surely_absent = !code.empty()};
  }
  if (!is_success(response)) throw InputError(explain(response, revision));
  std::optional<RemoteFile> description = read_description(response, file);
  if (!description) {
    throw InputError(
        "{}: {} does not answer like a Hugging Face hub: it gave no valid commit, ETag and size "
        "for {}. Check HF_ENDPOINT and your proxy",
        id_, settings_.endpoint, file);
  }
  return {.file = std::move(description)};
}

Listing HubClient::list_files(const std::string& revision, Retries retries) {
  constexpr size_t most_bytes = size_t{64} << 20;
  std::string body;
  HttpRequest request{.url = fmt::format("{}/api/models/{}/revision/{}", settings_.endpoint, id_,
                                         percent_encoded(revision)),
                      .bearer_token = settings_.token,
                      .silence_timeout = settings_.lookup_timeout};
  request.on_body = [&](std::string_view bytes) {
    if (body.size() > most_bytes)
      throw InputError("{}: the list of files is too long", request.url);
    body += bytes;
  };
  const HttpResponse response = ask(request, retries, [&] { body.clear(); });
  if (!is_success(response)) throw InputError(explain(response, revision));

  const Json answer = parse_json(body, request.url);
  const std::string* commit = find_string(answer, "sha");
  if (commit == nullptr || !is_commit_hash(*commit)) {
    throw InputError(
        "{}: names no commit, as a Hugging Face hub would. Check HF_ENDPOINT and your proxy",
        request.url);
  }
  Listing listing{*commit};
  for (const Json& file : member_or_null(answer, "siblings")) {
    if (const std::string* name = find_string(file, "rfilename")) listing.files.push_back(*name);
  }
  return listing;
}

HttpResponse HubClient::ask(const HttpRequest& request, Retries retries,
                            const std::function<void()>& restart) {
  HttpResponse response = http_.send(request);
  for (RetryCounts counts; retries == Retries::usual; response = http_.send(request)) {
    const int attempts =
        response.failure == Failure::none ? lookup_attempts : unanswered_lookup_attempts;
    if (!wait_to_retry(response, attempts, counts)) break;
    restart();
  }
  return response;
}

void HubClient::download(const RemoteFile& file, int64_t first_byte,
                         const std::function<void(std::string_view)>& on_bytes) {
  int64_t received = first_byte;
  RetryCounts counts;
  HttpRequest request = request_for(file.commit, file.name);
  request.silence_timeout = settings_.download_timeout;
  request.on_body = [&](std::string_view bytes) {
    if (std::ssize(bytes) > file.bytes - received) {
      throw InputError("{}: {} sent more than the {} bytes that it announced for {}", id_,
                       settings_.endpoint, file.bytes, file.name);
    }
    on_bytes(bytes);
    received += std::ssize(bytes);
    counts = {};
  };

  while (received < file.bytes) {
    request.first_byte = received;
    HttpResponse response = http_.send(request);
    if (received == file.bytes) break;
    if (is_success(response)) {
      response.failure = Failure::interrupted;
      response.failure_cause = "the file ended early";
    }
    if (!wait_to_retry(response, download_attempts, counts)) {
      const std::string cause =
          response.failure != Failure::none ? response.failure_cause : describe_status(response);
      throw InputError(
          "{}: the download of {} stopped after {} of {} bytes ({}). Run the command again to "
          "go on from there",
          id_, file.name, received, file.bytes, cause);
    }
  }
}

bool HubClient::wait_to_retry(const HttpResponse& response, int attempts,
                              RetryCounts& counts) const {
  if (!may_pass(response)) return false;
  if (const std::optional<std::chrono::seconds> wait = asked_wait(response)) {
    if (*wait > longest_asked_wait || ++counts.asked_waits > most_asked_waits) return false;
    if (on_notice_) {
      on_notice_(fmt::format("{} is busy (HTTP status {}); waiting {} s, as it asks",
                             settings_.endpoint, response.status, wait->count()));
    }
    std::this_thread::sleep_for(*wait);
    return true;
  }
  if (++counts.failures >= attempts) return false;
  const std::chrono::milliseconds first_pause = response.status == too_many_requests ? 1s : 250ms;
  std::this_thread::sleep_for(first_pause * (1 << (counts.failures - 1)));
  return true;
}

HttpRequest HubClient::request_for(const std::string& revision, const std::string& file) const {
  std::string url =
      fmt::format("{}/{}/resolve/{}", settings_.endpoint, id_, percent_encoded(revision));
  for (const std::filesystem::path& part : std::filesystem::path(file)) {
    url += "/" + percent_encoded(part.string());
  }
  return {.url = url, .bearer_token = settings_.token};
}

std::string HubClient::explain(const HttpResponse& response, const std::string& revision) const {
  const std::string& hub = settings_.endpoint;
  if (response.failure != Failure::none) {
    return fmt::format(
        "{} is not a folder, the cache lacks some or all of it, and {} cannot be reached ({}). "
        "Check the network, your proxy and HF_ENDPOINT",
        id_, hub, response.failure_cause);
  }

  const std::string code = response.header("x-error-code");
  const std::string_view token_remedy = settings_.token.empty()
                                            ? "set HF_TOKEN to your access token"
                                            : "check that your token (HF_TOKEN) may read it";
  if (code == "GatedRepo") {
    return fmt::format("{} is gated. Ask for access at {}/{}, and {}", id_, hub, id_, token_remedy);
  }
  if (code == "RevisionNotFound") {
    return fmt::format("{} has no branch, tag or commit named '{}'", id_, revision);
  }
  if (response.header("x-error-message").starts_with("Invalid credentials")) {
    return fmt::format("{}: {} does not accept your token. Renew or unset HF_TOKEN, or log in anew",
                       id_, hub);
  }
  // To a stranger, the hub answers alike for a private model and for none.
  if (response.status == unauthorized || response.status == not_found) {
    return fmt::format(
        "{} is not a folder, and was not found on {}. Check the spelling; if it is private, {}",
        id_, hub, token_remedy);
  }
  if (response.status == forbidden) {
    return fmt::format(
        "{}: {} refuses access (HTTP status 403). If the model is gated or private, {}", id_, hub,
        token_remedy);
  }
  return fmt::format("{}: {} answered with {}. Try again later", id_, hub,
                     describe_status(response));
}

}  // namespace shardlm
