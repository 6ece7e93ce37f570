// A job's output. It only grows, in the order of the input, and is all that resuming needs.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string_view>

#include "base/descriptor.h"
#include "base/stopwatch.h"
#include "formats/data/prompt_file.h"
#include "runtime/console.h"
#include "serve/batch/fingerprint.h"

namespace shardlm::batch {

// What becomes of the results that a file has already.
enum class Earlier : uint8_t { refuse, resume, overwrite };

struct Tally {
  int64_t results = 0;
  int64_t errors = 0;
  // Of the first line with an error.
  int64_t error_line = 0;
  std::string error;

  void add_error(int64_t line, const std::string& message);
};

class OutputFile {
 public:
  // Creates it if need be, and locks it. Throws InputError.
  OutputFile(std::filesystem::path path, Earlier earlier, const PromptFile& input,
             const Console& console);

  // Moves `lines` past those whose results are kept, and gives `job` their day. Throws InputError
  // unless they are this job's. The file is not changed.
  Tally resume(PromptLines& lines, Fingerprint& job,
               const std::function<void(int64_t results)>& on_progress);

  // The first call removes what is not kept. Both throw WriteError, or InputError if another
  // program has changed the file.
  void append(std::string_view results);
  // Waits until all is on the disk.
  void sync();

 private:
  void lock(const Console& console) const;

  std::filesystem::path path_;
  const PromptFile& input_;
  Descriptor file_;
  // Of the results that are kept, and those appended.
  int64_t size_bytes_ = 0;
  bool has_appended_ = false;
  Stopwatch since_sync_;
};

}  // namespace shardlm::batch
