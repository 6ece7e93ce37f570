// Threads that take tasks in the order in which they were posted.
#pragma once

#include <condition_variable>
#include <cstddef>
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

// Keeps tasks apart by the size of their input, so that none waits for much larger ones.
class SizedQueues {
 public:
  // Each class ends 16 times as far up as the one before, and the third has no end.
  explicit SizedQueues(size_t small_bytes) : small_bytes_(small_bytes) {}

  void post(size_t bytes, std::function<void()> task);

 private:
  size_t small_bytes_;
  WorkQueue small_{2};
  WorkQueue medium_{2};
  WorkQueue large_{1};
};

}  // namespace shardlm
