// Scalars for TensorBoard: Event messages, in TensorFlow's checksummed records.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "train/log/log_file.h"

namespace shardlm {

struct Scalar {
  std::string tag;
  double value = 0;
};

// A TensorBoard that is running cannot follow a file that shrinks. So each start of a run has a
// file of its own, which tells the reader to forget the steps after `steps_done`.
class EventFile {
 public:
  // With no steps done, it deletes the event files that earlier runs left in `folder`.
  EventFile(const std::filesystem::path& folder, int64_t steps_done);

  void append(int64_t step, std::span<const Scalar> scalars);
  void sync() { file_.sync(); }

 private:
  void append_event(int64_t step, std::string_view content);

  LogFile file_;
};

}  // namespace shardlm
