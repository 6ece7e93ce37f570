#include "base/descriptor.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace shardlm {

int check_system(int result, std::string_view action) {
  if (result >= 0) return result;
  const int error = errno;
  throw std::system_error(error, std::generic_category(), "cannot " + std::string(action));
}

Descriptor::~Descriptor() {
  if (is_open()) close(number_);
}

Descriptor memory_file(std::string_view text) {
  Descriptor file(check_system(memfd_create("shardlm", MFD_CLOEXEC), "create a file in memory"));
  append_to(file, text);
  return file;
}

void append_to(const Descriptor& file, std::string_view text) {
  while (!text.empty()) {
    const auto written = static_cast<int>(write(file.number(), text.data(), text.size()));
    text.remove_prefix(check_system(written, "write to a file in memory"));
  }
}

std::string contents_of(const Descriptor& file) {
  std::string text;
  std::array<char, 65536> block{};
  while (true) {
    // Other processes share the file's position, so this leaves it alone.
    const auto size =
        static_cast<int>(pread(file.number(), block.data(), block.size(), std::ssize(text)));
    if (check_system(size, "read a file in memory") == 0) return text;
    text.append(block.data(), size);
  }
}

void silence(int stream) {
  const Descriptor null(open("/dev/null", O_RDWR | O_CLOEXEC));
  dup2(null.number(), stream);
}

}  // namespace shardlm
