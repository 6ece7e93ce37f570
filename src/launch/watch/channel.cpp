#include "launch/watch/channel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <sstream>

#include "launch/watch/waiting.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

struct Header {
  Message::Kind kind = Message::Kind::heartbeat;
  int32_t number = 0;
  uint64_t text_bytes = 0;
};

}  // namespace

std::string join_fields(const std::vector<std::string>& fields) {
  std::string text;
  for (const std::string& field : fields) {
    text += field + '\0';
  }
  return text;
}

std::vector<std::string> split_fields(const std::string& text) {
  std::istringstream stream(text);
  std::vector<std::string> fields;
  for (std::string field; std::getline(stream, field, '\0');) {
    fields.push_back(field);
  }
  return fields;
}

bool Channel::is_intact() const {
  return !has_event(descriptor(), POLLRDHUP);
}

void Channel::send(const Message& message) const {
  const Header header{message.kind, message.number, message.text.size()};
  const std::string bytes =
      std::string(reinterpret_cast<const char*>(&header), sizeof(header)) + message.text;
  const std::scoped_lock lock(*sending_);
  for (std::string_view left = bytes; !left.empty();) {
    const ssize_t sent =
        TEMP_FAILURE_RETRY(::send(descriptor(), left.data(), left.size(), MSG_NOSIGNAL));
    if (sent < 0) return;
    left.remove_prefix(sent);
  }
}

void Channel::limit_sending(std::chrono::milliseconds limit) const {
  const timeval time{.tv_sec = limit / 1s, .tv_usec = (limit % 1s) / 1us};
  setsockopt(descriptor(), SOL_SOCKET, SO_SNDTIMEO, &time, sizeof(time));
}

void Channel::send_heartbeat() const {
  if (has_event(descriptor(), POLLOUT)) send({Message::Kind::heartbeat});
}

bool Channel::read_some() {
  std::array<char, 16384> block{};
  const ssize_t size = recv(descriptor(), block.data(), block.size(), MSG_DONTWAIT);
  if (size > 0) input_.append(block.data(), size);
  return size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
}

std::optional<Message> Channel::next() {
  Header header;
  if (input_.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, input_.data(), sizeof(header));
  if (input_.size() - sizeof(header) < header.text_bytes) return std::nullopt;
  Message message{header.kind, header.number, input_.substr(sizeof(header), header.text_bytes)};
  input_.erase(0, sizeof(header) + header.text_bytes);
  return message;
}

std::optional<Message> Channel::receive(std::chrono::milliseconds patience) {
  constexpr auto tick = 100ms;
  for (AwakeClock clock(tick); clock.now() < patience;) {
    if (std::optional<Message> message = next()) return message;
    if (has_event(descriptor(), POLLIN, tick) && !read_some()) break;
  }
  return next();
}

void Channel::wake_on_news() const {
  fcntl(descriptor(), F_SETOWN, getpid());
  if (fcntl(descriptor(), F_SETSIG, SIGCONT) == 0) fcntl(descriptor(), F_SETFL, O_ASYNC);
}

}  // namespace shardlm
