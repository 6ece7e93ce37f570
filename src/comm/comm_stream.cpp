#include "comm/comm_stream.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

namespace shardlm {
namespace {

class InlineStream final : public CommStream {
 public:
  explicit InlineStream(std::unique_ptr<TensorLink> link) : link_(std::move(link)) {}

  Ticket submit(Job job) override {
    job(*link_);
    return 0;
  }

  void wait(Ticket /*ticket*/) override {}
  void drain() override {}
  double seconds_lost() const override { return link_->seconds_spent(); }

 private:
  std::unique_ptr<TensorLink> link_;
};

class ThreadedStream final : public CommStream {
 public:
  ThreadedStream(Communicator& communicator, Device& device, Queue& compute)
      : compute_(compute),
        // Collectives on the host queue nothing, and a second queue would be a second thread team.
        own_queue_(device.is_host() ? nullptr : device.create_queue()),
        link_(link_ranks(communicator, device, own_queue_ ? *own_queue_ : compute)),
        worker_([this] { serve(); }) {}

  ThreadedStream(const ThreadedStream&) = delete;
  ThreadedStream& operator=(const ThreadedStream&) = delete;

  // The jobs left are still run, as other ranks wait for them.
  ~ThreadedStream() override {
    {
      const std::scoped_lock lock(mutex_);
      is_closing_ = true;
    }
    changed_.notify_all();
    worker_.join();
  }

  Ticket submit(Job job) override {
    compute_.sync();
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
    changed_.notify_all();
    return ++submitted_;
  }

  void wait(Ticket ticket) override {
    const auto start = std::chrono::steady_clock::now();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return finished_ >= ticket || error_; });
    lost_ += std::chrono::steady_clock::now() - start;
    if (error_) std::rethrow_exception(error_);
  }

  void drain() override { wait(submitted_); }
  double seconds_lost() const override { return lost_.count(); }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (!error_) {
      changed_.wait(lock, [&] { return !jobs_.empty() || is_closing_; });
      if (jobs_.empty()) return;
      const Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      const std::exception_ptr error = attempt(job);
      lock.lock();
      error_ = error;
      ++finished_;
      changed_.notify_all();
    }
  }

  std::exception_ptr attempt(const Job& job) {
    try {
      job(*link_);
      if (own_queue_) own_queue_->sync();
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  Queue& compute_;
  std::unique_ptr<Queue> own_queue_;
  std::unique_ptr<TensorLink> link_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  Ticket submitted_ = 0;
  Ticket finished_ = 0;
  std::exception_ptr error_;
  bool is_closing_ = false;
  std::chrono::duration<double> lost_{};
  std::thread worker_;
};

}  // namespace

std::unique_ptr<CommStream> open_comm_stream(Communicator& communicator, Device& device,
                                             Queue& queue, bool overlap) {
  if (overlap) return std::make_unique<ThreadedStream>(communicator, device, queue);
  return std::make_unique<InlineStream>(link_ranks(communicator, device, queue));
}

}  // namespace shardlm
