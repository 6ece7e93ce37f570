// Threads that take tasks in the order in which they were posted.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace shardlm {

// Its end waits for the tasks that have begun, and drops the rest.
class WorkQueue {
 public:
  explicit WorkQueue(int threads);

  // The task must not throw.
  void post(std::function<void()> task);

 private:
  void work(const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any posted_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::jthread> threads_;
};

}  // namespace shardlm
