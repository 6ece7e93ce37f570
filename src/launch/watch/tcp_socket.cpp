// The TCP port of sockets.h, and the handshake that opens it.
#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <sstream>
#include <stdexcept>

#include "launch/watch/sockets.h"
#include "launch/watch/waiting.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// What strangers can take up.
constexpr size_t most_unknown_callers = 256;
constexpr size_t longest_hello = 1024;

std::string random_token() {
  std::array<unsigned char, 16> bytes{};
  check_system(getentropy(bytes.data(), bytes.size()), "get random bytes");
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

// In a time that does not tell where they differ.
bool is_same_secret(std::string_view left, std::string_view right) {
  if (left.size() != right.size()) return false;
  int difference = 0;
  for (size_t index = 0; index < left.size(); ++index) {
    difference |= left[index] ^ right[index];
  }
  return difference == 0;
}

void set_option(int socket, int level, int option, int value) {
  check_system(setsockopt(socket, level, option, &value, sizeof(value)), "set up a socket");
}

Descriptor open_tcp_socket() {
  Descriptor opened(check_system(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                                 "create a socket for the ranks"));
  set_option(opened.number(), IPPROTO_TCP, TCP_NODELAY, 1);
  return opened;
}

sockaddr_in place_of(const std::string& address, uint16_t port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {inet_addr(address.c_str())}};
}

// Nothing while it is still connecting, and then 0 or an errno.
std::optional<int> outcome_of(const Descriptor& socket, std::chrono::milliseconds patience) {
  if (!has_event(socket.number(), POLLOUT, patience)) return std::nullopt;
  int error = 0;
  socklen_t size = sizeof(error);
  getsockopt(socket.number(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error;
}

}  // namespace

TcpListener::TcpListener(const std::vector<std::string>& addresses)
    : listener_(open_tcp_socket()), token_(random_token()) {
  sockaddr_in place = place_of(addresses.size() == 1 ? addresses.front() : "0.0.0.0", 0);
  auto* generic = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof(place);
  check_system(bind(listener_.number(), generic, size), "open a port for the ranks");
  check_system(listen(listener_.number(), SOMAXCONN), "listen for the ranks");
  check_system(getsockname(listener_.number(), generic, &size), "read a socket's name");
  ticket_ = fmt::format("{} {} {}", token_, ntohs(place.sin_port), fmt::join(addresses, " "));
  poller_.add(listener_.number());
}

void TcpListener::accept_caller() {
  Descriptor socket(accept4(listener_.number(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!socket.is_open()) return;
  if (unknown_.size() == most_unknown_callers) unknown_.pop_front();
  poller_.add(socket.number());
  unknown_.emplace_back(std::move(socket));
}

std::optional<Caller> TcpListener::admit(std::chrono::milliseconds patience) {
  const std::optional<int> ready = poller_.next_ready(patience);
  if (ready == listener_.number()) accept_caller();
  const auto caller = std::ranges::find(unknown_, ready.value_or(-1), &Channel::descriptor);
  if (caller == unknown_.end()) return std::nullopt;

  const bool is_there = caller->read_some();
  const std::optional<Message> hello = caller->next();
  if (!hello && is_there && caller->unread_bytes() < longest_hello) return std::nullopt;
  poller_.remove(*ready);
  Channel channel = std::move(*caller);
  unknown_.erase(caller);
  if (!hello || hello->kind != Message::Kind::hello) return std::nullopt;
  const std::vector<std::string> fields = split_fields(hello->text);
  if (fields.size() != 2 || !is_same_secret(fields.front(), token_)) return std::nullopt;
  channel.send({Message::Kind::welcome});
  return Caller{std::move(channel), fields.back(), hello->number};
}

Channel connect_tcp(const std::string& ticket, const std::string& own_host, pid_t own_process,
                    std::chrono::milliseconds patience) {
  std::istringstream words(ticket);
  std::string token;
  uint16_t port = 0;
  words >> token >> port;
  const std::vector<std::string> addresses(std::istream_iterator<std::string>(words), {});

  int error = ETIMEDOUT;
  std::list<Descriptor> calls;
  for (const std::string& address : addresses) {
    const sockaddr_in place = place_of(address, port);
    Descriptor call = open_tcp_socket();
    const int result =
        connect(call.number(), reinterpret_cast<const sockaddr*>(&place), sizeof(place));
    if (result == 0 || errno == EINPROGRESS) {
      calls.push_back(std::move(call));
    } else {
      error = errno;
    }
  }

  constexpr auto turn = 10ms;
  for (AwakeClock clock(1s); !calls.empty() && clock.now() < patience;) {
    Descriptor call = std::move(calls.front());
    calls.pop_front();
    const std::optional<int> outcome = outcome_of(call, turn);
    if (!outcome) {
      calls.push_back(std::move(call));
      continue;
    }
    error = *outcome != 0 ? *outcome : ECONNRESET;
    if (*outcome != 0) continue;
    fcntl(call.number(), F_SETFL, 0);
    Channel channel(std::move(call));
    channel.send({Message::Kind::hello, own_process, join_fields({token, own_host})});
    const std::optional<Message> answer = channel.receive(patience);
    if (answer && answer->kind == Message::Kind::welcome) return channel;
  }
  throw std::runtime_error(fmt::format(
      "cannot connect to the first host at {}, port {}: {}. Its firewall must let the other hosts "
      "in on any TCP port; --interface picks another network",
      fmt::join(addresses, " or "), port, std::strerror(calls.empty() ? error : ETIMEDOUT)));
}

void break_when_cut_off(const Channel& channel, std::chrono::milliseconds timeout) {
  set_option(channel.descriptor(), SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(channel.descriptor(), IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(channel.descriptor(), IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(channel.descriptor(), IPPROTO_TCP, TCP_USER_TIMEOUT,
             static_cast<int>(timeout.count()));
}

}  // namespace shardlm
