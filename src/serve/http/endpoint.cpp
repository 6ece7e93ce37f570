#include "serve/http/endpoint.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <future>
#include <thread>

#include "base/error.h"
#include "serve/http/connection.h"

namespace shardlm::http {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// How many connections over the limit are told so at a time. Any more are just closed.
constexpr size_t max_refused_connections = 256;
constexpr std::chrono::milliseconds accept_retry_time{100};
constexpr std::chrono::seconds abandoning_time{1};

tcp::endpoint resolve(asio::io_context& context, const std::string& host, int port) {
  error_code error;
  const auto found = tcp::resolver(context).resolve(host, std::to_string(port),
                                                    tcp::resolver::numeric_service, error);
  if (error || found.empty()) {
    throw InputError("--host {}: {}; give an address of this machine, or 0.0.0.0 for all of them",
                     host, error.message());
  }
  // For a name with both kinds of address, the one that every client can reach.
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return entry;
  }
  return *found.begin();
}

tcp::acceptor listen_on(asio::io_context& context, const std::string& host, int port) {
  const tcp::endpoint place = resolve(context, host, port);
  try {
    return {context, place};
  } catch (const boost::system::system_error& failure) {
    const error_code error = failure.code();
    if (error == asio::error::address_in_use || error == asio::error::access_denied) {
      throw InputError("--port {}: {}; choose another, or 0 for any free one", port,
                       error.message());
    }
    throw InputError("--host {}: {}; give an address of this machine, or 0.0.0.0 for all of them",
                     host, error.message());
  }
}

std::string spell(const tcp::endpoint& place) {
  const std::string host = place.address().to_string();
  return fmt::format("{}:{}", place.address().is_v6() ? "[" + host + "]" : host, place.port());
}

}  // namespace

class Endpoint::State {
 public:
  State(const std::string& host, int port, Limits limits)
      : server_{.limits = limits},
        acceptor_(listen_on(context_, host, port)),
        retry_(context_),
        place_(acceptor_.local_endpoint()),
        address_(spell(place_)) {}

  const tcp::endpoint& place() const { return place_; }
  const std::string& address() const { return address_; }

  void start(Handler& handler) {
    server_.handler = &handler;
    accept();
    running_ = std::async(std::launch::async, [this] { context_.run(); });
  }

  // The thread ends by itself, when it has no connection left.
  void close() {
    if (!running_.valid()) return;
    asio::post(context_, [this] { stop_taking_requests(); });
    if (running_.wait_for(server_.limits.closing_time) == std::future_status::timeout) {
      asio::post(context_, [this] { fail_all("the server shut down before this was all sent"); });
    }
    running_.wait();
  }

  void abandon(const std::string& message) {
    asio::post(context_, [this, message] {
      stop_taking_requests();
      fail_all(message);
    });
    std::shared_future(running_).wait_for(abandoning_time);
  }

 private:
  void fail_all(const std::string& message) {
    for (Connection* connection : server_.connections)
      connection->fail(message);
  }

  void stop_taking_requests() {
    server_.closing = true;
    acceptor_.close();
    retry_.cancel();
    for (Connection* connection : server_.connections)
      connection->close_if_idle();
  }

  void accept() {
    if (server_.closing) return;
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (server_.closing) return;
      if (error) {
        // Out of file descriptors, most likely.
        retry_.expires_after(accept_retry_time);
        retry_.async_wait([this](error_code /*cancelled*/) { accept(); });
        return;
      }
      if (server_.connections.size() < server_.limits.connections + max_refused_connections) {
        std::make_shared<Connection>(std::move(socket), server_)->start();
      }
      accept();
    });
  }

  ServerContext server_;
  asio::io_context context_{1};
  tcp::acceptor acceptor_;
  asio::steady_timer retry_;
  tcp::endpoint place_;
  std::string address_;
  std::shared_future<void> running_;
};

Endpoint::Endpoint(const std::string& host, int port, Limits limits)
    : state_(std::make_unique<State>(host, port, limits)) {}

Endpoint::~Endpoint() {
  close();
}

const std::string& Endpoint::address() const {
  return state_->address();
}

int Endpoint::port() const {
  return state_->place().port();
}

bool Endpoint::is_loopback() const {
  return state_->place().address().is_loopback();
}

void Endpoint::start(Handler& handler) {
  state_->start(handler);
}

void Endpoint::close() {
  state_->close();
}

void Endpoint::abandon(const std::string& message) {
  state_->abandon(message);
}

}  // namespace shardlm::http
