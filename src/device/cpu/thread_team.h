// The threads of one rank. They wait as its Communicator does, so ranks can outnumber cores.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "base/waitable_counter.h"
#include "device/cpu/cpu_device.h"

namespace shardlm {

class ThreadTeam {
 public:
  // The calling thread is the first member.
  explicit ThreadTeam(const CpuSettings& settings);
  ~ThreadTeam();
  ThreadTeam(const ThreadTeam&) = delete;
  ThreadTeam& operator=(const ThreadTeam&) = delete;

  int64_t size() const { return std::ssize(workers_) + 1; }

  // Calls `task(index)`, which must not throw, for each index below `count`, and waits for all.
  // Each thread goes through an equal run of the indices, and then helps with the others' runs. So
  // data mostly stays with one core from job to job.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    for_each_by_member(count, [&](int64_t index, int /*member*/) { task(index); });
  }

  // Likewise `task(index, member)`, with the number below size() of the thread that runs it.
  template <class Task>
  void for_each_by_member(int64_t count, const Task& task) {
    run({.count = count, .task = &task, .call = [](const void* erased, int64_t index, int member) {
           (*static_cast<const Task*>(erased))(index, member);
         }});
  }

  // Calls `task(range)` for consecutive ranges of at most `step` that cover `count`.
  template <class Task>
  void for_ranges(int64_t count, int64_t step, const Task& task) {
    for_each(divide_up(count, step), [&](int64_t index) {
      task(Range{index * step, std::min(count, (index + 1) * step)});
    });
  }

 private:
  struct Job {
    int64_t count = 0;
    const void* task = nullptr;
    void (*call)(const void* task, int64_t index, int member) = nullptr;
  };

  struct alignas(64) Share {
    std::atomic<int64_t> unclaimed{0};
  };

  int64_t first_task(int64_t member) const { return job_.count * member / std::ssize(shares_); }
  void run(const Job& job);
  void take_tasks(int member);
  void serve(int member);
  void dismiss();

  WaitableCounter jobs_started_;
  WaitableCounter tasks_finished_;
  alignas(64) Job job_;
  std::atomic<bool> is_dismissed_{false};
  std::vector<Share> shares_;
  WaitStyle wait_style_;
  std::vector<std::thread> workers_;
};

}  // namespace shardlm
