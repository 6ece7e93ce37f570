#include "launch/line.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "launch/awake_clock.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

struct Header {
  Message::Kind kind = Message::Kind::beat;
  int32_t number = 0;
  uint64_t text_bytes = 0;
};

bool has_event(int descriptor, short events, std::chrono::milliseconds patience) {
  pollfd watched{.fd = descriptor, .events = events};
  return poll(&watched, 1, static_cast<int>(patience.count())) == 1;
}

}  // namespace

std::string join_fields(const std::vector<std::string>& fields) {
  std::string text;
  for (const std::string& field : fields) {
    if (&field != &fields.front()) text += '\0';
    text += field;
  }
  return text;
}

std::vector<std::string> split_fields(std::string_view text, size_t most) {
  std::vector<std::string> fields;
  for (size_t end = text.find('\0'); end != std::string::npos && fields.size() + 1 < most;
       end = text.find('\0')) {
    fields.emplace_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  fields.emplace_back(text);
  return fields;
}

bool Line::is_intact() const {
  return !has_event(descriptor(), POLLRDHUP, 0ms);
}

void Line::send(const Message& message) const {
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

void Line::limit_sending(std::chrono::milliseconds limit) const {
  const timeval time{.tv_sec = limit / 1s, .tv_usec = (limit % 1s) / 1us};
  setsockopt(descriptor(), SOL_SOCKET, SO_SNDTIMEO, &time, sizeof(time));
}

void Line::send_beat() const {
  if (has_event(descriptor(), POLLOUT, 0ms)) send({Message::Kind::beat});
}

bool Line::read_some() {
  std::array<char, 16384> block{};
  const ssize_t size = recv(descriptor(), block.data(), block.size(), MSG_DONTWAIT);
  if (size > 0) input_.append(block.data(), size);
  return size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
}

std::optional<Message> Line::next() {
  Header header;
  if (input_.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, input_.data(), sizeof(header));
  if (input_.size() - sizeof(header) < header.text_bytes) return std::nullopt;
  Message message{header.kind, header.number, input_.substr(sizeof(header), header.text_bytes)};
  input_.erase(0, sizeof(header) + header.text_bytes);
  return message;
}

std::optional<Message> Line::receive(std::chrono::milliseconds patience) {
  constexpr auto tick = 100ms;
  for (AwakeClock clock(tick); clock.now() < patience;) {
    if (std::optional<Message> message = next()) return message;
    if (has_event(descriptor(), POLLIN, tick) && !read_some()) break;
  }
  return next();
}

void Line::wake_on_news() const {
  fcntl(descriptor(), F_SETOWN, getpid());
  if (fcntl(descriptor(), F_SETSIG, SIGCONT) == 0) fcntl(descriptor(), F_SETFL, O_ASYNC);
}

}  // namespace shardlm
