#include "formats/hub_client.h"

#include <charconv>
#include <filesystem>
#include <thread>

#include "base/error.h"
#include "formats/hub_name.h"

namespace shardlm {
namespace {

using Failure = HttpResponse::Failure;

// A look-up gives up sooner, so that a machine with no network hears of it at once.
constexpr int lookup_attempts = 3;
// Counted since the last byte arrived.
constexpr int download_attempts = 5;

constexpr int unauthorized = 401;
constexpr int forbidden = 403;
constexpr int not_found = 404;
constexpr int too_many_requests = 429;

bool is_success(const HttpResponse& response) {
  return response.failure == Failure::none && response.status < 400;
}

bool may_pass(const HttpResponse& response) {
  if (response.failure != Failure::none) return response.failure != Failure::lasting;
  return response.status == too_many_requests || response.status >= 500;
}

void pause_after(int failures) {
  std::this_thread::sleep_for(std::chrono::milliseconds(125) * (1 << failures));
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

HubClient::HubClient(HubSettings settings, std::string id)
    : settings_(std::move(settings)), id_(std::move(id)) {}

std::optional<RemoteFile> HubClient::look_up(const std::string& revision, const std::string& file) {
  HttpRequest request = request_for(revision, file);
  request.silence_timeout = settings_.lookup_timeout;
  request.final_header = "x-linked-size";

  HttpResponse response = http_.send(request);
  for (int failures = 1; failures < lookup_attempts; ++failures) {
    if (!may_pass(response) || response.failure == Failure::timed_out) break;
    pause_after(failures);
    response = http_.send(request);
  }

  // Mirrors send no error code.
  const std::string code = response.header("x-error-code");
  if (response.status == not_found && (code.empty() || code == "EntryNotFound")) {
    return std::nullopt;
  }
  if (!is_success(response)) throw InputError(explain(response, revision));
  std::optional<RemoteFile> description = read_description(response, file);
  if (!description) {
    throw InputError(
        "{}: {} does not answer like a Hugging Face hub: it gave no valid commit, ETag and size "
        "for {}. Check HF_ENDPOINT and your proxy",
        id_, settings_.endpoint, file);
  }
  return description;
}

void HubClient::download(const RemoteFile& file, int64_t first_byte,
                         const std::function<void(std::string_view)>& on_bytes) {
  int64_t received = first_byte;
  int failures = 0;
  HttpRequest request = request_for(file.commit, file.name);
  request.silence_timeout = settings_.download_timeout;
  request.on_body = [&](std::string_view bytes) {
    if (std::ssize(bytes) > file.bytes - received) {
      throw InputError("{}: {} sent more than the {} bytes that it announced for {}", id_,
                       settings_.endpoint, file.bytes, file.name);
    }
    on_bytes(bytes);
    received += std::ssize(bytes);
    failures = 0;
  };

  while (received < file.bytes) {
    request.first_byte = received;
    HttpResponse response = http_.send(request);
    if (received == file.bytes) break;
    if (is_success(response)) {
      response.failure = Failure::interrupted;
      response.failure_cause = "the file ended early";
    }
    if (!may_pass(response) || ++failures == download_attempts) {
      const std::string cause = response.failure != Failure::none
                                    ? response.failure_cause
                                    : fmt::format("HTTP status {}", response.status);
      throw InputError(
          "{}: the download of {} stopped after {} of {} bytes ({}). Run the command again to "
          "go on from there",
          id_, file.name, received, file.bytes, cause);
    }
    pause_after(failures);
  }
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
  return fmt::format("{}: {} answered with HTTP status {}. Try again later", id_, hub,
                     response.status);
}

}  // namespace shardlm
