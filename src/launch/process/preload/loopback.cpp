// A library that is preloaded into MPICH's mpiexec for a job on one host. Hydra always listens on
// every interface, even when it forks its only proxy, and has no setting against that.
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

namespace {

// We are first in the list. The proxy and the ranks get the rest, and so bind as they please.
[[gnu::constructor]] void leave_preload_list() {
  const char* list = std::getenv("LD_PRELOAD");
  const char* separator = list != nullptr ? std::strchr(list, ':') : nullptr;
  if (separator != nullptr) {
    setenv("LD_PRELOAD", separator + 1, /*replace=*/1);
  } else {
    unsetenv("LD_PRELOAD");
  }
}

}  // namespace

extern "C" [[gnu::visibility("default")]] int bind(int fd, const sockaddr* addr,
                                                   socklen_t len) noexcept {
  sockaddr_in loopback{};
  if (addr->sa_family == AF_INET && len >= sizeof(loopback)) {
    std::memcpy(&loopback, addr, sizeof(loopback));
    loopback.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    addr = reinterpret_cast<const sockaddr*>(&loopback);
    // The proxy and the ranks would inherit it.
    fcntl(fd, F_SETFD, FD_CLOEXEC);
  }
  return static_cast<int>(syscall(SYS_bind, fd, addr, len));
}
