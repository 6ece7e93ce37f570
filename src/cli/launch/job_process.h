// The child that holds a job's ranks: MPI's launcher, or for one rank this program itself.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <string>

#include "cli/launch/descriptor.h"

namespace shardlm {

// It has a session of its own, so the terminal's signals reach only us, and its output is kept
// from the user.
class JobProcess {
 public:
  // The ranks are told to connect to `lifeline_address`. `title` is their one argument, for ps.
  JobProcess(int ranks, const std::string& lifeline_address, const std::string& title);
  JobProcess(const JobProcess&) = delete;
  JobProcess& operator=(const JobProcess&) = delete;
  // Gives it a moment to end by itself, then kills it.
  ~JobProcess();

  bool has_ended();
  void wait_for_end(std::chrono::milliseconds patience);

  // The start of what it and the ranks printed, on one line.
  std::string output_summary() const;

 private:
  Descriptor output_ = memory_file();
  pid_t process_ = 0;
  bool has_ended_ = false;
};

}  // namespace shardlm
