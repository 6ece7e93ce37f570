#include "serve/log_writer.h"

#include <fmt/format.h>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/integers.h"

namespace shardlm {

struct LogWriter::State {
  std::mutex mutex;
  std::condition_variable changed;
  std::string unwritten;
  int64_t dropped = 0;
  bool is_closing = false;
  bool has_ended = false;

  void run(const std::function<void(std::string_view)>& write) {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return !unwritten.empty() || is_closing; });
      if (unwritten.empty()) break;
      std::string text = std::exchange(unwritten, {});
      if (dropped > 0) {
        text += fmt::format("note: {} lines were dropped, as the log was not being read\n",
                            std::exchange(dropped, 0));
      }
      lock.unlock();
      if (write) write(text);
      lock.lock();
    }
    has_ended = true;
    changed.notify_all();
  }
};

LogWriter::LogWriter(std::function<void(std::string_view)> write)
    : state_(std::make_shared<State>()),
      thread_([state = state_, write = std::move(write)] { state->run(write); }) {}

LogWriter::~LogWriter() {
  std::unique_lock lock(state_->mutex);
  state_->is_closing = true;
  state_->changed.notify_all();
  const bool has_ended =
      state_->changed.wait_for(lock, std::chrono::seconds(1), [this] { return state_->has_ended; });
  lock.unlock();
  if (has_ended) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

void LogWriter::add(std::string_view line) {
  const std::scoped_lock lock(state_->mutex);
  if (std::ssize(state_->unwritten) > mebibyte) {
    ++state_->dropped;
    return;
  }
  state_->unwritten.append(line).push_back('\n');
  state_->changed.notify_all();
}

}  // namespace shardlm
