#include "cli/launch/lifeline.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstring>
#include <sstream>

#include "base/error.h"

namespace shardlm {
namespace {

// An abstract address is a zero byte and then a name.
constexpr size_t name_offset = offsetof(sockaddr_un, sun_path) + 1;

// The three standard streams, the orders and the result.
using SentFiles = std::array<int, 5>;

struct ReportPacket {
  Report::Kind kind = Report::Kind::started;
  int number = 0;
  std::array<char, 8192> message{};
};

// A packet that carries a rank count and open files.
struct AssignmentPacket {
  AssignmentPacket() = default;
  AssignmentPacket(const AssignmentPacket&) = delete;
  AssignmentPacket& operator=(const AssignmentPacket&) = delete;

  int ranks = 0;
  iovec body{.iov_base = &ranks, .iov_len = sizeof(ranks)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(SentFiles))> control{};
  msghdr header{.msg_iov = &body,
                .msg_iovlen = 1,
                .msg_control = control.data(),
                .msg_controllen = control.size()};
};

Descriptor open_socket() {
  return Descriptor(check_system(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0),
                                 "create a socket for the ranks"));
}

ucred peer_of(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  check_system(getsockopt(socket.number(), SOL_SOCKET, SO_PEERCRED, &peer, &size),
               "identify a socket's peer");
  return peer;
}

bool has_hung_up(int socket, int timeout_ms) {
  pollfd watched{.fd = socket, .events = POLLRDHUP};
  return poll(&watched, 1, timeout_ms) == 1;
}

// The count of arguments, then each of them, all ended by zero bytes. The rest is the note.
void unpack_orders(const std::string& orders, Assignment& assignment) {
  std::istringstream stream(orders);
  std::string count;
  std::getline(stream, count, '\0');
  assignment.arguments.resize(std::stoul(count));
  for (std::string& argument : assignment.arguments) {
    std::getline(stream, argument, '\0');
  }
  assignment.note = orders.substr(stream.tellg());
}

}  // namespace

Descriptor pack_orders(const std::vector<std::string>& arguments, const std::string& note) {
  std::string orders = std::to_string(arguments.size()) + '\0';
  for (const std::string& argument : arguments) {
    orders += argument + '\0';
  }
  return memory_file(orders + note);
}

std::optional<Lifeline> Lifeline::connect_to(const std::string& address) {
  sockaddr_un target{.sun_family = AF_UNIX};
  const size_t length = address.copy(&target.sun_path[1], sizeof(target.sun_path) - 1);
  Descriptor socket = open_socket();
  if (connect(socket.number(), reinterpret_cast<sockaddr*>(&target), name_offset + length) != 0 ||
      peer_of(socket).uid != geteuid()) {
    return std::nullopt;
  }
  return Lifeline(std::move(socket));
}

pid_t Lifeline::peer_process() const {
  return peer_of(socket_).pid;
}

bool Lifeline::is_intact() const {
  return !has_hung_up(descriptor(), 0);
}

void Lifeline::wait_until_broken() const {
  fcntl(descriptor(), F_SETOWN, getpid());
  if (fcntl(descriptor(), F_SETSIG, SIGCONT) == 0) fcntl(descriptor(), F_SETFL, O_ASYNC);
  while (!has_hung_up(descriptor(), -1)) {
  }
}

void Lifeline::send_assignment(int ranks, const Descriptor& orders,
                               const Descriptor& result) const {
  const SentFiles files{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO, orders.number(),
                        result.number()};
  AssignmentPacket packet;
  packet.ranks = ranks;
  cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  rights->cmsg_len = CMSG_LEN(sizeof(files));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), files.data(), sizeof(files));
  const auto sent = static_cast<int>(sendmsg(descriptor(), &packet.header, MSG_NOSIGNAL));
  if (errno != EPIPE && errno != ECONNRESET) check_system(sent, "reach a rank");
}

std::optional<Assignment> Lifeline::receive_assignment() const {
  AssignmentPacket packet;
  if (TEMP_FAILURE_RETRY(recvmsg(descriptor(), &packet.header, MSG_CMSG_CLOEXEC)) <= 0) {
    return std::nullopt;
  }
  SentFiles files{};
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet.header);
  invariant(rights != nullptr && rights->cmsg_len == CMSG_LEN(sizeof(files)),
            "an assignment comes with its files");
  std::memcpy(files.data(), CMSG_DATA(rights), sizeof(files));

  const auto [input, output, error, orders, result] = files;
  Assignment assignment{.ranks = packet.ranks, .result = Descriptor(result)};
  for (const int stream : {input, output, error}) {
    assignment.streams.emplace_back(stream);
  }
  unpack_orders(contents_of(Descriptor(orders)), assignment);
  return assignment;
}

void Lifeline::send_report(const Report& report) const {
  ReportPacket packet{.kind = report.kind, .number = report.number};
  report.message.copy(packet.message.data(), packet.message.size() - 1);
  TEMP_FAILURE_RETRY(send(descriptor(), &packet, sizeof(packet), MSG_NOSIGNAL));
}

std::optional<Report> Lifeline::receive_report() const {
  ReportPacket packet;
  if (TEMP_FAILURE_RETRY(recv(descriptor(), &packet, sizeof(packet), 0)) != sizeof(packet)) {
    return std::nullopt;
  }
  packet.message.back() = '\0';
  return Report{packet.kind, packet.number, packet.message.data()};
}

LifelineListener::LifelineListener() : socket_(open_socket()) {
  // Given no name, the kernel picks an unused abstract one.
  const sockaddr unnamed{.sa_family = AF_UNIX};
  check_system(bind(descriptor(), &unnamed, sizeof(unnamed.sa_family)), "name a socket");
  check_system(listen(descriptor(), SOMAXCONN), "listen for the ranks");
}

std::string LifelineListener::address() const {
  sockaddr_un own{};
  socklen_t size = sizeof(own);
  check_system(getsockname(descriptor(), reinterpret_cast<sockaddr*>(&own), &size),
               "read a socket's name");
  return {&own.sun_path[1], size - name_offset};
}

std::optional<Lifeline> LifelineListener::accept_rank() const {
  Descriptor socket(
      check_system(accept4(descriptor(), nullptr, nullptr, SOCK_CLOEXEC), "accept a rank"));
  if (peer_of(socket).uid != geteuid()) return std::nullopt;
  return Lifeline(std::move(socket));
}

}  // namespace shardlm
