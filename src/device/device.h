// A place to compute: its memory, and in-order queues of coarse kernels.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "base/memory.h"
#include "device/kernels.h"
#include "device/tensor.h"

namespace shardlm {

// Fills `target` with some rows of a coded format, each of MatrixShape::row_bytes(). It may throw,
// and several threads may call it at once.
using ReadCodedRows = std::function<void(Range rows, std::span<std::byte> target)>;

// Work runs in the order given, possibly later. Scratch memory grows to fit the largest kernel
// seen, so a loop of like steps allocates nothing.
class Queue {
 public:
  virtual ~Queue() = default;

  // Copies between tensors of one shape and dtype. An upload has read the host's side when it
  // returns; a download has written it after the next sync().
  virtual void upload(const Tensor& host, const Tensor& target) = 0;
  virtual void download(const Tensor& source, const Tensor& host) = 0;

  // Converts whole rows (f32, f16 or bf16) to the matrix's format and stores them from
  // `first_row` on. Like upload, it has read them when it returns.
  virtual void upload_rows(const Tensor& host, const Matrix& target, int64_t first_row) = 0;
  // Likewise for a coded format: it stores those `rows` of what `read` reads.
  virtual void upload_coded_rows(const ReadCodedRows& read, Range rows, const Matrix& target,
                                 int64_t first_row) = 0;

  // Throws InputError, naming what it lacks, if the device cannot run this kernel.
  virtual void run(const Kernel& kernel) = 0;

  // Calls `work`, or repeats what an earlier call with this key queued. Under one key, `work` must
  // always queue the same kernels with the same arguments (but for the length of Batch::pages),
  // and neither copy to or from the host nor sync.
  virtual void replay(int64_t /*key*/, const std::function<void()>& work) { work(); }

  // Waits for all queued work, and throws the first error.
  virtual void sync() = 0;
};

enum class MemoryUse {
  // All of it will be written, so large pages cost nothing.
  dense,
  // Where the device can, only the parts that get written take up memory.
  sparse,
  // Likewise, but it fills in long stretches, so large pages cost little.
  growing,
};

class Device {
 public:
  virtual ~Device() = default;

  // For reports: "avx2", or a GPU's name.
  virtual std::string description() const = 0;

  // Whether the host can address this device's memory, and kernels have run when they return.
  virtual bool is_host() const = 0;

  // Equal on two ranks of one host exactly if they draw on the same memory.
  virtual std::string memory_id() const = 0;
  virtual MemoryBudget memory_budget() const = 0;

  // Zeros, aligned to 256 bytes. A buffer or queue must not outlive its device.
  virtual Buffer allocate(int64_t bytes, MemoryUse use) = 0;
  virtual std::unique_ptr<Queue> create_queue() = 0;
};

}  // namespace shardlm
