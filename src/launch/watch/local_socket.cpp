// The Unix socket of sockets.h.
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <span>

#include "base/error.h"
#include "launch/watch/sockets.h"

namespace shardlm {
namespace {

// An abstract address is a zero byte and then a name.
constexpr size_t name_offset = offsetof(sockaddr_un, sun_path) + 1;

constexpr size_t most_streams = 4;

// One byte that carries open files.
struct StreamsPacket {
  StreamsPacket() = default;
  StreamsPacket(const StreamsPacket&) = delete;
  StreamsPacket& operator=(const StreamsPacket&) = delete;

  char byte = 0;
  iovec body{.iov_base = &byte, .iov_len = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(most_streams * sizeof(int))> control{};
  msghdr header{.msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

Descriptor open_local_socket() {
  return Descriptor(check_system(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0),
                                 "create a socket for the ranks"));
}

ucred peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  check_system(getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size),
               "identify a socket's peer");
  return peer;
}

void send_streams(const Descriptor& socket, std::span<const int> streams) {
  StreamsPacket packet;
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  rights->cmsg_len = CMSG_LEN(streams.size_bytes());
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), streams.data(), streams.size_bytes());
  const auto sent = static_cast<int>(sendmsg(socket.number(), &packet.header, MSG_NOSIGNAL));
  if (errno != EPIPE && errno != ECONNRESET) check_system(sent, "reach a rank");
}

std::optional<std::vector<int>> receive_streams(const Descriptor& socket) {
  StreamsPacket packet;
  if (TEMP_FAILURE_RETRY(recvmsg(socket.number(), &packet.header, MSG_CMSG_CLOEXEC)) <= 0) {
    return std::nullopt;
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  invariant(rights != nullptr, "a local channel starts with the user's streams");
  std::vector<int> streams((rights->cmsg_len - CMSG_LEN(0)) / sizeof(int));
  std::memcpy(streams.data(), CMSG_DATA(rights), std::span(streams).size_bytes());
  return streams;
}

}  // namespace

std::optional<Channel> connect_local(const std::string& address, std::vector<Descriptor>& streams) {
  sockaddr_un target{.sun_family = AF_UNIX};
  const size_t length = address.copy(&target.sun_path[1], sizeof(target.sun_path) - 1);
  Descriptor socket = open_local_socket();
  if (connect(socket.number(), reinterpret_cast<sockaddr*>(&target), name_offset + length) != 0 ||
      peer_of(socket).uid != geteuid()) {
    return std::nullopt;
  }
  const std::optional<std::vector<int>> received = receive_streams(socket);
  if (!received) return std::nullopt;
  streams = std::vector<Descriptor>(received->begin(), received->end());
  return Channel(std::move(socket));
}

std::array<Channel, 2> channel_pair() {
  std::array<int, 2> ends{};
  check_system(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "create a socket");
  return {Channel(Descriptor(ends[0])), Channel(Descriptor(ends[1]))};
}

LocalListener::LocalListener() : socket_(open_local_socket()) {
  // Given no name, the kernel picks an unused abstract one.
  const sockaddr unnamed{.sa_family = AF_UNIX};
  check_system(bind(descriptor(), &unnamed, sizeof(unnamed.sa_family)), "name a socket");
  check_system(listen(descriptor(), SOMAXCONN), "listen for the ranks");
}

std::string LocalListener::address() const {
  sockaddr_un own{};
  socklen_t size = sizeof(own);
  check_system(getsockname(descriptor(), reinterpret_cast<sockaddr*>(&own), &size),
               "read a socket's name");
  return {&own.sun_path[1], size - name_offset};
}

std::optional<Caller> LocalListener::admit(const std::string& own_host,
                                           const Channel* leader) const {
  Descriptor socket(
      check_system(accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank"));
  const ucred peer = peer_of(socket);
  if (peer.uid != geteuid()) return std::nullopt;
  std::vector streams{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
  if (leader != nullptr) streams.push_back(leader->descriptor());
  send_streams(socket, streams);
  return Caller{Channel(std::move(socket)), own_host, peer.pid, /*is_local=*/true};
}

}  // namespace shardlm
