// Writes to the standard streams at once, and notices when that fails.
#pragma once

#include <stdexcept>
#include <string_view>

namespace shardlm {

// The reader of standard output has gone, as after `| head`. The program ends quietly.
class OutputClosed : public std::runtime_error {
 public:
  OutputClosed() : std::runtime_error("standard output was closed") {}
};

// For results. Throws OutputClosed, or another error for a full disk and the like.
void print_output(std::string_view text);

// The same check for what a library wrote through stdio or std::cout.
void flush_output();

// For progress and logs, on standard error. A failure there is nothing to stop for.
void print_log(std::string_view text);

// Likewise for whole lines that may come while this process or another shows a line of progress.
// That leaves the cursor at its start, so they take its place.
void print_notice(std::string_view lines);

}  // namespace shardlm
