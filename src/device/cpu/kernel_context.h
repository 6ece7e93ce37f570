// What a queue's kernels work with: its threads, and scratch memory that grows to fit.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "device/cpu/attention/tasks.h"
#include "device/cpu/cpu_device.h"
#include "device/cpu/formats/format.h"
#include "device/cpu/thread_team.h"
#include "device/device.h"

namespace shardlm {

// The `index`th of `parts` nearly equal ranges that cover `count` and start on a `granule`.
constexpr Range part_of(int64_t count, int64_t granule, int64_t parts, int64_t index) {
  const int64_t granules = divide_up(count, granule);
  return {granules * index / parts * granule,
          std::min(count, granules * (index + 1) / parts * granule)};
}

// Empty if the range has no such block.
constexpr Range block_of(Range range, int64_t block_size, int64_t index) {
  return {std::min(range.end, range.begin + (index * block_size)),
          std::min(range.end, range.begin + ((index + 1) * block_size))};
}

class KernelContext;

// The kernels as they are built for one instruction set.
struct CpuKernels {
  void (*run)(const Kernel& kernel, KernelContext& context);
  FormatKernels (*format)(WeightFormat format);
};

class KernelContext {
 public:
  KernelContext(Device& device, const CpuSettings& settings, const CpuKernels& kernels)
      : team_(settings), device_(device), kernels_(kernels) {}

  void run(const Kernel& kernel) { kernels_.run(kernel, *this); }
  FormatKernels format_of(const Matrix& matrix) const {
    return kernels_.format(matrix.shape.format);
  }

  ThreadTeam& team() { return team_; }
  AttentionTasks& attention_tasks() { return attention_tasks_; }

  // Lasts until the next call, and holds anything at first.
  std::byte* shared_scratch(int64_t bytes) { return reserve(shared_, bytes); }

  // Calls `task(index, scratch)` for each index below `count`, with a Scratch of its thread's own
  // that holds anything at first.
  template <class Scratch, class Task>
  void for_each_with(int64_t count, const Task& task) {
    for_each_with_bytes(count, sizeof(Scratch), [&](int64_t index, std::byte* scratch) {
      task(index, *reinterpret_cast<Scratch*>(scratch));
    });
  }

  // Likewise with `bytes` of scratch, aligned to a cache line.
  template <class Task>
  void for_each_with_bytes(int64_t count, int64_t bytes, const Task& task) {
    bytes = round_up(bytes, 64);
    std::byte* scratch = reserve(private_, team_.size() * bytes);
    team_.for_each_by_member(
        count, [&](int64_t index, int member) { task(index, scratch + (member * bytes)); });
  }

  // Calls `task(row)` for each row, unless the tensor is empty. A thread takes `step` rows at a
  // time, or by default as many as their length calls for.
  template <class Task>
  void for_each_row(const Tensor& tensor, const Task& task, int64_t step = 0) {
    if (tensor.empty()) return;
    if (step == 0) step = divide_up(task_elements, tensor.columns);
    team_.for_ranges(tensor.rows, step, [&](Range rows) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        task(row);
      }
    });
  }

  // Calls `task(row, columns)` for pieces that cover the tensor, cutting long rows too.
  template <class Task>
  void for_each_piece(const Tensor& tensor, const Task& task) {
    if (tensor.columns <= task_elements) {
      for_each_row(tensor, [&](int64_t row) { task(row, Range{0, tensor.columns}); });
      return;
    }
    // Longer pieces keep each thread's streams from memory running.
    const int64_t pieces = std::min(divide_up(tensor.columns, task_elements), 16 * team_.size());
    team_.for_each(tensor.rows * pieces, [&](int64_t index) {
      task(index / pieces, part_of(tensor.columns, 64, pieces, index % pieces));
    });
  }

 private:
  // About worth waking a thread for.
  static constexpr int64_t task_elements = 16384;

  struct Memory {
    Buffer buffer;
    int64_t bytes = 0;
  };

  std::byte* reserve(Memory& memory, int64_t bytes) {
    if (bytes > memory.bytes) {
      memory = {};
      memory = {device_.allocate(bytes, MemoryUse::dense), bytes};
    }
    return memory.buffer.get();
  }

  ThreadTeam team_;
  Device& device_;
  const CpuKernels& kernels_;
  AttentionTasks attention_tasks_;
  Memory shared_;
  Memory private_;
};

}  // namespace shardlm
