// One client's connection: reads its requests in turn, and writes their answers.
#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <chrono>
#include <memory>
#include <optional>
#include <set>

#include "serve/http/endpoint.h"

namespace shardlm::http {

class Connection;

// What the connections share. Only the server's thread touches it.
struct ServerContext {
  Limits limits;
  Handler* handler = nullptr;
  std::set<Connection*> connections;
  // Each large body has a copy.
  std::shared_ptr<void> large_body_claim = std::make_shared<bool>();
  bool closing = false;
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(boost::asio::ip::tcp::socket socket, ServerContext& server);
  ~Connection();

  // Lives until its client goes. One that is over the limit only gets a 503.
  void start();

  // Ends the connection unless a request is being answered.
  void close_if_idle();
  void close();
  // Ends the answer under way, if there is one, with a 503.
  void fail(const std::string& message);

 private:
  template <class Result = void>
  using Task = boost::asio::awaitable<Result>;

  // What the request asks of its response.
  struct ResponseOptions {
    std::string path;
    Headers headers;
    bool keep_alive = false;
    bool head_only = false;
    bool chunked = false;
  };

  Task<> run(bool over_limit);
  // Each returns whether the connection can take another request.
  Task<bool> serve_request();
  Task<bool> answer(Request request);

  Task<bool> await_request(std::chrono::milliseconds patience);
  Task<bool> relay_answer();
  // Returns whether the stream has ended.
  Task<bool> send_events(Exchange::Output output);
  void begin_outcome();
  void record_outcome();
  void watch_for_departure();

  std::string head_of(const Response& response, std::string_view framing);
  Task<> send(Response response);
  Task<> refuse(int status, std::string message);
  Task<> refuse_unreadable(boost::system::error_code error);
  Task<> write(std::string_view bytes);
  Task<> linger();

  boost::asio::ip::tcp::socket socket_;
  ServerContext& server_;
  boost::beast::flat_buffer input_;
  // Cancelled to tell of new output, or of the client's departure.
  boost::asio::steady_timer alarm_;
  bool woken_ = false;
  ResponseOptions options_;
  // While a request is being answered.
  std::shared_ptr<Exchange> exchange_;
  // Takes the place of the events that have not been sent.
  std::optional<Response> parting_error_;
  // From a request's first byte until it has been recorded.
  std::optional<Outcome> outcome_;
  std::chrono::steady_clock::time_point arrival_;
};

}  // namespace shardlm::http
