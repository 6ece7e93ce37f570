// Owns a file descriptor, and checks system calls.
#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace shardlm {

// Returns `result`, or throws "cannot ACTION: " and errno's text if it is negative.
int check_system(int result, std::string_view action);

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int number() const { return number_; }
  bool is_open() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// A file with no name, for text of any size that another process is to read or write.
Descriptor memory_file(std::string_view text = {});
void append_to(const Descriptor& file, std::string_view text);
std::string contents_of(const Descriptor& file);

// Points a standard stream at /dev/null.
void silence(int stream);

}  // namespace shardlm
