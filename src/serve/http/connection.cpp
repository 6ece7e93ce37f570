#include "serve/http/connection.h"

#include <fmt/format.h>
#include <boost/asio/as_tuple.hpp>
#include <boost/asio/cancel_after.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <utility>

#include "formats/files/characters.h"

namespace shardlm::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast::http;
using boost::system::error_code;
using Clock = std::chrono::steady_clock;

constexpr size_t read_bytes = 16 * size_t{1024};
constexpr size_t write_bytes = 256 * size_t{1024};
constexpr std::chrono::seconds linger_time{2};

// Makes an operation return its error, which is operation_aborted if it takes too long.
auto within(Clock::duration time) {
  return asio::cancel_after(time, asio::as_tuple);
}

Request request_with(const beast::request_header<>& head) {
  const std::string_view target = head.target();
  Request request{.method = head.method() == beast::verb::head ? "GET" : head.method_string(),
                  .path = std::string(target.substr(0, target.find('?')))};
  for (const auto& field : head) {
    request.headers.emplace_back(lower_case(field.name_string()), field.value());
  }
  return request;
}

std::string as_chunk(std::string_view bytes, bool last) {
  std::string chunk = bytes.empty() ? "" : fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes);
  if (last) chunk += "0\r\n\r\n";
  return chunk;
}

}  // namespace

Connection::Connection(asio::ip::tcp::socket socket, ServerContext& server)
    : socket_(std::move(socket)),
      server_(server),
      input_(2 * (server.limits.head_bytes + read_bytes)),
      alarm_(socket_.get_executor()) {
  server_.connections.insert(this);
}

Connection::~Connection() {
  server_.connections.erase(this);
}

void Connection::start() {
  // Whatever goes wrong ends this connection alone.
  asio::co_spawn(socket_.get_executor(),
                 run(server_.connections.size() > server_.limits.connections),
                 [self = shared_from_this()](const std::exception_ptr&) {
                   self->close();
                   self->record_outcome();
                 });
}

void Connection::close_if_idle() {
  if (!exchange_) close();
}

void Connection::fail(const std::string& message) {
  if (!exchange_) return;
  parting_error_ = server_.handler->refusal(options_.path, 503, message);
  exchange_->fail(*parting_error_);
}

void Connection::close() {
  error_code ignored;
  ignored = socket_.close(ignored);
  alarm_.cancel();
  if (exchange_) exchange_->close();
}

Connection::Task<> Connection::run(bool over_limit) {
  socket_.set_option(asio::ip::tcp::no_delay(true));
  socket_.non_blocking(true);
  if (over_limit) {
    begin_outcome();
    co_await refuse(503, fmt::format("the server has {} connections, its limit; try again later",
                                     server_.limits.connections));
  } else {
    auto patience = server_.limits.head_time;
    do {
      if (!co_await await_request(patience)) co_return;
      patience = server_.limits.idle_time;
      begin_outcome();
    } while (co_await serve_request());
  }
  record_outcome();
  if (!server_.closing) co_await linger();
}

void Connection::begin_outcome() {
  outcome_.emplace();
  arrival_ = Clock::now();
}

void Connection::record_outcome() {
  if (!outcome_) return;
  if (exchange_) outcome_->usage = exchange_->usage();
  outcome_->seconds = std::chrono::duration<double>(Clock::now() - arrival_).count();
  server_.handler->record(*std::exchange(outcome_, std::nullopt));
}

Connection::Task<bool> Connection::await_request(std::chrono::milliseconds patience) {
  if (input_.size() > 0) co_return true;
  const auto [error, count] =
      co_await socket_.async_read_some(input_.prepare(read_bytes), within(patience));
  input_.commit(count);
  co_return !error;
}

Connection::Task<bool> Connection::serve_request() {
  const Limits& limits = server_.limits;
  options_ = {};
  beast::request_parser<beast::string_body> parser;
  parser.header_limit(limits.head_bytes);
  parser.body_limit(limits.body_bytes);
  error_code error = std::get<0>(
      co_await beast::async_read_header(socket_, input_, parser, within(limits.head_time)));

  Request request = request_with(parser.get());
  outcome_->method = request.method;
  outcome_->path = request.path;
  options_ = {.path = request.path,
              .headers = server_.handler->common_headers(request),
              .keep_alive = parser.get().keep_alive(),
              .head_only = parser.get().method() == beast::verb::head,
              .chunked = parser.get().version() >= 11};
  if (error) {
    co_await refuse_unreadable(error);
    co_return false;
  }
  if (std::optional<Response> response = server_.handler->screen(request)) {
    options_.keep_alive = options_.keep_alive && parser.is_done();
    co_await send(std::move(*response));
    co_return options_.keep_alive;
  }

  if (parser.chunked() || parser.content_length().value_or(0) > limits.large_body_bytes) {
    if (std::cmp_greater(server_.large_body_claim.use_count(), limits.large_bodies)) {
      co_await refuse(503, "the server is reading too many large requests; try again later");
      co_return false;
    }
    request.body_claim = server_.large_body_claim;
  }
  if (!parser.is_done()) {
    if (options_.chunked && lower_case(request.header("expect")) == "100-continue") {
      co_await write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    error =
        std::get<0>(co_await beast::async_read(socket_, input_, parser, within(limits.body_time)));
  }
  if (error) {
    co_await refuse_unreadable(error);
    co_return false;
  }
  request.body = std::move(parser.get().body());
  co_return co_await answer(std::move(request));
}

Connection::Task<bool> Connection::answer(Request request) {
  const auto wake = [executor = socket_.get_executor(), weak = weak_from_this()] {
    asio::post(executor, [weak] {
      if (const auto self = weak.lock()) {
        self->woken_ = true;
        self->alarm_.cancel();
      }
    });
  };
  parting_error_.reset();
  exchange_ = std::make_shared<Exchange>(wake, server_.limits.backlog_bytes);
  server_.handler->handle(std::move(request), exchange_);
  watch_for_departure();
  const bool sent = co_await relay_answer();
  record_outcome();
  std::exchange(exchange_, nullptr)->close();
  socket_.cancel();
  if (!sent) co_return false;
  co_return options_.keep_alive && !server_.closing;
}

Connection::Task<bool> Connection::relay_answer() {
  bool streaming = false;
  bool silent = false;
  while (socket_.is_open()) {
    woken_ = false;
    Exchange::Output output = exchange_->take(silent);
    if (output.response) {
      co_await send(std::move(*output.response));
      co_return true;
    }
    if (output.streams) {
      if (!std::exchange(streaming, true)) {
        // Without chunks, only the end of the connection can end the body.
        options_.keep_alive = options_.keep_alive && options_.chunked;
        const std::string head = head_of({.content_type = "text/event-stream; charset=utf-8",
                                          .headers = {{"X-Accel-Buffering", "no"}}},
                                         options_.chunked ? "Transfer-Encoding: chunked\r\n" : "");
        co_await write(head);
      }
      if (co_await send_events(std::move(output))) co_return true;
    }
    silent = false;
    if (!woken_ && socket_.is_open()) {
      alarm_.expires_after(server_.limits.silence);
      silent = !std::get<0>(co_await alarm_.async_wait(asio::as_tuple));
    }
  }
  co_return false;
}

// In parts that end with an event, so that an error can follow any of them.
Connection::Task<bool> Connection::send_events(Exchange::Output output) {
  if (output.overflowed) {
    parting_error_ = server_.handler->refusal(
        options_.path, 408,
        fmt::format("the client left more than {} bytes of the stream unread, the limit",
                    server_.limits.backlog_bytes));
    exchange_->close();
  }
  std::string_view events = output.events;
  do {
    const size_t end = events.find("\n\n", write_bytes);
    std::string part(events.substr(0, end == std::string_view::npos ? end : end + 2));
    events.remove_prefix(part.size());
    if (output.overflowed || (parting_error_ && !events.empty())) {
      part = exchange_->event_style().error(*parting_error_);
      events = {};
      output.ended = true;
      output.error_status = parting_error_->status;
    }
    if (options_.chunked) part = as_chunk(part, output.ended && events.empty());
    co_await write(part);
  } while (!events.empty());
  if (output.ended) outcome_->status = output.error_status.value_or(200);
  co_return output.ended;
}

// A client's departure shows only to a reader. What it sends meanwhile is its next request.
void Connection::watch_for_departure() {
  const auto on_readable = [self = shared_from_this(), watched = exchange_](error_code error) {
    if (error || self->exchange_ != watched) return;
    self->input_.commit(self->socket_.read_some(self->input_.prepare(read_bytes), error));
    if (error && error != asio::error::would_block) {
      self->close();
    } else if (self->input_.size() < self->server_.limits.head_bytes) {
      self->watch_for_departure();
    }
  };
  socket_.async_wait(asio::socket_base::wait_read, on_readable);
}

std::string Connection::head_of(const Response& response, std::string_view framing) {
  options_.keep_alive = options_.keep_alive && !server_.closing;
  const std::string_view reason = beast::obsolete_reason(beast::int_to_status(response.status));
  std::string head = fmt::format("HTTP/1.1 {} {}\r\n{}Connection: {}\r\n", response.status, reason,
                                 framing, options_.keep_alive ? "keep-alive" : "close");
  if (!response.content_type.empty()) head += "Content-Type: " + response.content_type + "\r\n";
  for (const Headers* headers : {&response.headers, &std::as_const(options_.headers)}) {
    for (const auto& [name, value] : *headers)
      head += fmt::format("{}: {}\r\n", name, value);
  }
  return head + "\r\n";
}

Connection::Task<> Connection::send(Response response) {
  std::string bytes =
      head_of(response, fmt::format("Content-Length: {}\r\n", response.body.size()));
  if (!options_.head_only) bytes += std::exchange(response.body, {});
  co_await write(bytes);
  outcome_->status = response.status;
  record_outcome();
}

Connection::Task<> Connection::refuse(int status, std::string message) {
  options_.keep_alive = false;
  co_await send(server_.handler->refusal(options_.path, status, message));
}

Connection::Task<> Connection::refuse_unreadable(error_code error) {
  const Limits& limits = server_.limits;
  if (error == asio::error::operation_aborted) {
    return refuse(408, "the request took too long to arrive");
  }
  if (error == beast::error::body_limit) {
    return refuse(413, fmt::format("the request's body is larger than {} bytes, the limit",
                                   limits.body_bytes));
  }
  if (error == beast::error::header_limit || error == beast::error::buffer_overflow) {
    return refuse(431, fmt::format("the request's headers are larger than {} bytes, the limit",
                                   limits.head_bytes));
  }
  return refuse(400, "the request is not valid HTTP: " + error.message());
}

Connection::Task<> Connection::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const auto [error, count] = co_await asio::async_write(
        socket_, asio::buffer(bytes, write_bytes), within(server_.limits.write_time));
    if (error) throw boost::system::system_error(error);
    bytes.remove_prefix(count);
  }
}

// Closing with input unread resets the connection, and the client may lose the response.
Connection::Task<> Connection::linger() {
  socket_.shutdown(asio::socket_base::shutdown_send);
  const auto deadline = Clock::now() + linger_time;
  while (Clock::now() < deadline) {
    const auto [error, count] = co_await socket_.async_read_some(input_.prepare(read_bytes),
                                                                 within(deadline - Clock::now()));
    if (error) break;
  }
}

}  // namespace shardlm::http
