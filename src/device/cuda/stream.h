// What a GPU queue needs of the CUDA runtime and cuBLASLt. The tests have a second implementation,
// on the host.
#pragma once

#include <cstdint>
#include <functional>

#include "device/ops/matmul.h"
#include "device/tensor.h"

namespace shardlm::gpu {

struct GpuTraits {
  int multiprocessors = 0;
  // Whether a kernel can start before the one before it has ended: compute capability 9.0 and up.
  bool overlaps_kernels = false;
  // Whether the code that it runs has warpgroup.h.
  bool has_warpgroups = false;
  // What leaves room for a second block, on a GPU that has enough for two.
  int64_t overlapped_shared_bytes = 0;
};

// Work runs in the order given, and later.
class Stream {
 public:
  virtual ~Stream() = default;

  virtual GpuTraits traits() const = 0;
  // The cudaStream_t.
  virtual void* handle() = 0;

  // Zeros in the GPU's memory.
  virtual Buffer allocate(int64_t bytes) = 0;
  // Host memory that the GPU can copy to and from while the host goes on.
  virtual Buffer allocate_pinned(int64_t bytes) = 0;

  // Each side is in pinned memory or the GPU's.
  virtual void copy(const Tensor& source, const Tensor& target) = 0;
  // Every row starts on a multiple of 16 bytes, and there is no bias.
  virtual void multiply(const Matmul& matmul) = 0;

  // Runs nothing of what `work` queues, and returns a function that queues all of it at once.
  virtual std::function<void()> record(const std::function<void()>& work) = 0;

  virtual void sync() = 0;

  // Calls its argument until that returns true, or gives up by throwing.
  using Waiter = std::function<void(const std::function<bool()>& is_idle)>;
  // For work that may never end: from now on the host waits for this stream only through the
  // waiter. An empty one puts the driver's own wait back.
  virtual void wait_through(Waiter waiter) = 0;
};

struct Grid {
  int64_t x = 1;
  int64_t y = 1;
  int64_t z = 1;
  int threads = 0;
  int64_t shared_bytes = 0;
};

}  // namespace shardlm::gpu
