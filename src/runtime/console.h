// How code that never prints reaches whoever started it.
#pragma once

#include <fmt/format.h>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "base/progress.h"
#include "formats/hub/hub.h"

namespace shardlm {

// "1 rank", "2 ranks"
inline std::string counted(int count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

struct Console {
  // Gets whole lines, with their endings.
  std::function<void(std::string_view text)> log = [](std::string_view /*text*/) {};
  // In place of find_model(), for a caller that shows the progress of a download.
  std::function<std::filesystem::path(const ModelRequest&)> download;
  bool is_terminal = false;
  // Makes a display, which lasts until its last copy is gone.
  std::function<OnProgress()> make_progress_display;
  // For a log that people watch. Others would hold different lines from run to run.
  bool logs_progress = false;

  OnProgress show_progress() const {
    return make_progress_display && (is_terminal || logs_progress) ? make_progress_display()
                                                                   : nullptr;
  }

  template <class... Values>
  void note(fmt::format_string<Values...> format, Values&&... values) const {
    log("note: " + fmt::format(format, std::forward<Values>(values)...) + '\n');
  }

  // For the on_notice of the layers below.
  auto on_notice() const {
    return [console = *this](std::string_view text) { console.note("{}", text); };
  }
};

}  // namespace shardlm
