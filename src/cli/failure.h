// Turns an exception into an exit code and one line for standard error.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

namespace shardlm {

constexpr int exit_failure = 1;
constexpr int exit_bad_input = 2;

// What a shell reports for a process that this signal ended.
constexpr int exit_code_of_signal(int signal) {
  return 128 + signal;
}

// Why the program ends. With an empty message it ends quietly.
class Failure : public std::runtime_error {
 public:
  Failure(int exit_code, const std::string& message)
      : std::runtime_error(message), exit_code_(exit_code) {}

  int exit_code() const { return exit_code_; }

 private:
  int exit_code_;
};

// Describes the exception being handled. Failures other than bad input name `rank`.
Failure current_failure(std::optional<int> rank = std::nullopt);

// "shardlm: MESSAGE\n", with the message's control characters escaped.
std::string error_line(const Failure& failure);

// Prints that line and returns the exit code.
int report(const Failure& failure);

}  // namespace shardlm
