// Writes a log on a thread of its own, so that a reader who falls behind holds up no request.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <thread>

namespace shardlm {

class LogWriter {
 public:
  // `write` may block. It must need nothing that ends before the process does.
  explicit LogWriter(std::function<void(std::string_view)> write);
  // Waits a second at most for the rest to be written.
  ~LogWriter();

  // From any thread. While too much is unwritten, lines are dropped, and the log says how many.
  void add(std::string_view line);

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace shardlm
