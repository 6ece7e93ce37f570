// Another program that we run: MPI's launcher or its proxy, ssh, or one rank.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"

namespace shardlm {

using Environment = std::map<std::string, std::string>;

Environment own_environment();
// To and from "NAME=VALUE".
std::vector<std::string> assignments_of(const Environment& environment);
Environment environment_of(const std::vector<std::string>& assignments);

struct Invocation {
  std::vector<std::string> command;
  Environment environment;
};

// Makes this process that program. Throws if it cannot.
[[noreturn]] void become(const Invocation& invocation);

// It has a session of its own, so the terminal's signals reach only us, and its output is kept
// from the user.
class ChildProcess {
 public:
  // Throws std::system_error if it cannot be run.
  explicit ChildProcess(const Invocation& invocation, std::string_view input = {});
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  // Gives it a moment to end by itself, then kills it.
  ~ChildProcess();

  // As a shell would report it. Nothing while it runs.
  std::optional<int> exit_code();
  bool has_ended() { return exit_code().has_value(); }
  void wait_for_end(std::chrono::milliseconds patience);
  void end();

  std::string output() const { return contents_of(output_); }
  // The start of that, on one line.
  std::string output_summary() const;

 private:
  Descriptor output_ = memory_file();
  pid_t process_ = 0;
  std::optional<int> exit_code_;
};

}  // namespace shardlm
