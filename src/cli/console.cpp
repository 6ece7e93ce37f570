#include "cli/console.h"

#include <unistd.h>

#include <fmt/format.h>
#include <chrono>
#include <cstdlib>
#include <map>
#include <memory>
#include <utility>

#include "base/integers.h"
#include "cli/progress_line.h"
#include "formats/files/characters.h"
#include "launch/output.h"
#include "launch/terminal.h"

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr Clock::duration download_bar_interval = 100ms;
constexpr Clock::duration download_line_interval = 3s;
constexpr Clock::duration wait_interval = 60s;
constexpr int64_t bar_width = 20;

std::string amount_of(const DownloadProgress& progress) {
  return fmt::format("{} of {} MiB", divide_up(progress.received_bytes, mebibyte),
                     divide_up(progress.total_bytes, mebibyte));
}

// A bar for each large file on a terminal; elsewhere a line every few seconds. The indicators
// library is of no use here: it sets the process's locale, and aborts if that is not installed.
class DownloadDisplay {
 public:
  DownloadDisplay() = default;
  DownloadDisplay(const DownloadDisplay&) = delete;
  DownloadDisplay& operator=(const DownloadDisplay&) = delete;
  ~DownloadDisplay() { end_bar(); }

  void show(const DownloadProgress& progress) {
    if (progress.file != file_ || progress.is_waiting != is_waiting_) {
      end_bar();
      file_ = progress.file;
      is_waiting_ = progress.is_waiting;
      // Ranks often wait a moment for each other, which is not worth a line.
      next_update_ = Clock::now() + (is_waiting_ ? download_line_interval : 0s);
    }
    const bool is_large = progress.total_bytes > mebibyte;
    const bool is_done = !is_waiting_ && progress.received_bytes == progress.total_bytes;
    if (Clock::now() < next_update_ && !(is_large && is_done)) return;

    if (is_waiting_) {
      print(fmt::format("Waiting for another process to download {}\n", file_), wait_interval);
    } else if (!is_large) {
      print(fmt::format("Downloading {}\n", file_), wait_interval);
    } else if (!is_terminal_) {
      print(fmt::format("Downloading {}: {}\n", file_, amount_of(progress)),
            download_line_interval);
    } else {
      const std::string filled(bar_width * progress.received_bytes / progress.total_bytes, '=');
      print(fmt::format("\r{} [{:{}}] {}", file_, filled, bar_width, amount_of(progress)),
            download_bar_interval);
      has_bar_ = true;
    }
  }

  void note(std::string_view text) {
    end_bar();
    print_log(fmt::format("note: {}\n", text));
  }

 private:
  void print(std::string_view text, Clock::duration pause) {
    print_log(text);
    next_update_ = Clock::now() + pause;
  }

  void end_bar() {
    if (has_bar_) print_log("\n");
    has_bar_ = false;
  }

  bool is_terminal_ = isatty(STDERR_FILENO) != 0;
  std::string file_;
  bool is_waiting_ = false;
  bool has_bar_ = false;
  Clock::time_point next_update_;
};

std::filesystem::path download_with_progress(ModelRequest request) {
  // A command asks once to check its flags and again as a rank, and should wait for a hub that is
  // down only once.
  static std::map<std::pair<std::string, ModelFiles>, std::filesystem::path> found;
  const std::pair key{request.model, request.files};
  if (const auto known = found.find(key); known != found.end()) return known->second;
  DownloadDisplay display;
  request.on_progress = [&](const DownloadProgress& progress) { display.show(progress); };
  request.on_notice = [&](std::string_view text) { display.note(text); };
  std::filesystem::path folder = find_model(request, HubSettings::from_environment());
  if (folder != request.model) found[key] = folder;
  return folder;
}

OnProgress make_progress_display() {
  return [line = std::make_shared<ProgressLine>()](std::string_view task, double fraction) {
    line->show(task, fraction, fmt::format("{}%", static_cast<int>(100 * fraction)));
  };
}

}  // namespace

Console console() {
  return {print_notice, download_with_progress, isatty(STDERR_FILENO) != 0, make_progress_display};
}

bool is_output_colored() {
  const char* no_color = std::getenv("NO_COLOR");
  return isatty(STDOUT_FILENO) != 0 && !is_dumb_terminal() &&
         (no_color == nullptr || *no_color == '\0');
}

std::string inert_text(std::string_view text) {
  std::string shown;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    // U+0080 to U+009F, among which are short forms of escape sequences.
    const bool is_upper_control = shown.ends_with('\xC2') && byte < 0xA0;
    if (is_upper_control) shown.pop_back();
    if (is_upper_control || byte == 0x7F || (byte < ' ' && !is_white_space(letter))) {
      shown += fmt::format("\\x{:02x}", byte);
    } else if (letter != '\r') {
      shown += letter;
    }
  }
  return shown;
}

}  // namespace shardlm
