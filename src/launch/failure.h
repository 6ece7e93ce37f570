// Turns an exception into an exit code and one line for standard error.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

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

// "rank 2", or "rank 2 on b" if there is a host to name. "a rank" before MPI has started.
std::string rank_name(std::optional<int> rank, std::string_view host);

// Describes the exception being handled. Failures other than bad input name `rank`. Those of a rank
// on another `host` than rank 0's all name both, as the files there are not the user's.
Failure current_failure(std::optional<int> rank = std::nullopt, std::string_view host = {});

// "SOURCE: TEXT\n", with the text's control characters escaped.
std::string log_line(std::string_view source, std::string_view text);

// That for "shardlm" and the failure's message, if it has one.
std::string error_line(const Failure& failure);

// Prints that line and returns the exit code.
int report(const Failure& failure);

// Where the process would otherwise abort, `speak` is called once, on the thread that failed, and
// then the process exits. Set it before other threads start.
void on_fatal_error(std::function<void(const Failure&)> speak);

}  // namespace shardlm
