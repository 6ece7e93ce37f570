#include "serve/work_queue.h"

#include <utility>

namespace shardlm {

WorkQueue::WorkQueue(int threads) {
  for (int index = 0; index < threads; ++index) {
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

void WorkQueue::post(std::function<void()> task) {
  {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
  }
  posted_.notify_one();
}

void WorkQueue::work(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, stop, [this] { return !tasks_.empty(); });
    if (stop.stop_requested()) return;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

void SizedQueues::post(size_t bytes, std::function<void()> task) {
  WorkQueue& larger = bytes <= 16 * small_bytes_ ? medium_ : large_;
  (bytes <= small_bytes_ ? small_ : larger).post(std::move(task));
}

}  // namespace shardlm
