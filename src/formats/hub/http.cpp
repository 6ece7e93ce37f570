#include "formats/hub/http.h"

#include <curl/curl.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <cstdlib>
#include <ctime>
#include <exception>

#include "base/error.h"
#include "formats/files/characters.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::seconds connect_timeout = 8s;
constexpr std::chrono::seconds longest_silence = 1h;
constexpr long max_redirects = 10;

template <class Value>
void set_option(CURL* curl, CURLoption option, Value value) {
  const CURLcode code = curl_easy_setopt(curl, option, value);
  if (code != CURLE_OK) {
    throw std::runtime_error(fmt::format("libcurl refused option {}: {}", static_cast<int>(option),
                                         curl_easy_strerror(code)));
  }
}

// libcurl reads the proxy variables by itself, but not these.
void trust_certificates_of_environment(CURL* curl) {
  const auto set_from = [curl](CURLoption option, const char* variable) {
    const char* path = std::getenv(variable);
    if (path != nullptr && *path != '\0') set_option(curl, option, path);
  };
  // The last one that is set wins.
  for (const char* variable : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    set_from(CURLOPT_CAINFO, variable);
    set_from(CURLOPT_PROXY_CAINFO, variable);
  }
  set_from(CURLOPT_CAPATH, "SSL_CERT_DIR");
}

HttpResponse::Failure failure_of(CURLcode code) {
  switch (code) {
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM:
      return HttpResponse::Failure::interrupted;
    default:
      return HttpResponse::Failure::lasting;
  }
}

// The state of one request. Each member function returns whether the transfer is to go on.
struct Exchange {
  const HttpRequest& request;
  HttpResponse response;
  int64_t body_bytes = 0;
  bool is_answered = false;
  std::exception_ptr exception;

  bool read_header(std::string_view line) {
    line = trim_end(line);
    if (line.starts_with("HTTP/")) {
      response = {};
    } else if (line.empty()) {
      is_answered = !response.header(request.final_header).empty();
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      const size_t value = std::min(line.find_first_not_of(" \t", colon + 1), line.size());
      response.headers[lower_case(line.substr(0, colon))] = line.substr(value);
    }
    return !is_answered;
  }

  bool read_body(std::string_view bytes) {
    if (body_bytes == 0 && response.headers.contains("content-range")) {
      const std::string wanted = fmt::format("bytes {}-", request.first_byte);
      if (!response.header("content-range").starts_with(wanted)) return false;
      body_bytes = request.first_byte;
    }
    const int64_t unwanted = std::clamp<int64_t>(request.first_byte - body_bytes, 0, bytes.size());
    body_bytes += std::ssize(bytes);
    if (unwanted < std::ssize(bytes)) request.on_body(bytes.substr(unwanted));
    return true;
  }
};

// An exception must not unwind through libcurl's C code.
template <bool (Exchange::*Read)(std::string_view)>
size_t callback(char* data, size_t /*one*/, size_t size, void* state) {
  auto& exchange = *static_cast<Exchange*>(state);
  try {
    if ((exchange.*Read)({data, size})) return size;
  } catch (...) {
    exchange.exception = std::current_exception();
  }
  return CURL_WRITEFUNC_ERROR;
}

void configure(CURL* curl, Exchange& exchange) {
  const HttpRequest& request = exchange.request;
  set_option(curl, CURLOPT_URL, request.url.c_str());
  set_option(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  set_option(curl, CURLOPT_USERAGENT, "shardlm");
  set_option(curl, CURLOPT_NOSIGNAL, 1L);
  set_option(curl, CURLOPT_FAILONERROR, 1L);
  set_option(curl, CURLOPT_FOLLOWLOCATION, 1L);
  set_option(curl, CURLOPT_MAXREDIRS, max_redirects);
  set_option(curl, CURLOPT_CONNECTTIMEOUT, connect_timeout.count());
  set_option(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  set_option(curl, CURLOPT_LOW_SPEED_TIME,
             std::min(request.silence_timeout, longest_silence).count());
  trust_certificates_of_environment(curl);
  if (!request.bearer_token.empty()) {
    set_option(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set_option(curl, CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
  }
  if (!request.on_body) set_option(curl, CURLOPT_NOBODY, 1L);
  if (request.first_byte > 0) {
    set_option(curl, CURLOPT_RANGE, fmt::format("{}-", request.first_byte).c_str());
  }
  set_option(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set_option(curl, CURLOPT_HEADERFUNCTION, callback<&Exchange::read_header>);
  set_option(curl, CURLOPT_HEADERDATA, &exchange);
  set_option(curl, CURLOPT_WRITEFUNCTION, callback<&Exchange::read_body>);
  set_option(curl, CURLOPT_WRITEDATA, &exchange);
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

std::optional<std::chrono::seconds> HttpResponse::retry_after() const {
  const std::string text = header("retry-after");
  if (text.empty()) return std::nullopt;
  if (text.find_first_not_of("0123456789") == std::string::npos) {
    return std::chrono::seconds(std::strtoll(text.c_str(), nullptr, 10));
  }
  const std::time_t date = curl_getdate(text.c_str(), nullptr);
  if (date < 0) return std::nullopt;
  return std::max(std::chrono::seconds(date - std::time(nullptr)), 0s);
}

HttpClient::HttpClient() : curl_(curl_easy_init(), curl_easy_cleanup) {
  invariant(curl_ != nullptr, "libcurl starts");
}

HttpResponse HttpClient::send(const HttpRequest& request) {
  CURL* curl = curl_.get();
  Exchange exchange{.request = request};
  std::array<char, CURL_ERROR_SIZE> detail{};
  // Afterwards the handle must not point into this frame.
  const std::unique_ptr<CURL, void (*)(CURL*)> reset(curl, curl_easy_reset);
  configure(curl, exchange);
  set_option(curl, CURLOPT_ERRORBUFFER, detail.data());

  const CURLcode code = curl_easy_perform(curl);
  if (exchange.exception) std::rethrow_exception(exchange.exception);

  HttpResponse response = std::move(exchange.response);
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  response.status = static_cast<int>(status);
  if (code == CURLE_OK || code == CURLE_HTTP_RETURNED_ERROR || exchange.is_answered) {
    return response;
  }
  response.failure = failure_of(code);
  response.failure_cause = detail[0] != '\0' ? detail.data() : curl_easy_strerror(code);
  if (code == CURLE_WRITE_ERROR) response.failure_cause = "the server sent the wrong range";
  return response;
}

std::string percent_encoded(std::string_view text) {
  const std::unique_ptr<char, void (*)(void*)> encoded(
      curl_easy_escape(nullptr, std::string(text).c_str(), 0), curl_free);
  invariant(encoded != nullptr, "a name can be encoded");
  return encoded.get();
}

}  // namespace shardlm
