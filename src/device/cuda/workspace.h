// A stream, and the GPU memory that its kernels use for themselves.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "device/cuda/stream.h"

namespace shardlm::gpu {

class Workspace {
 public:
  static constexpr int64_t counter_count = 4096;

  explicit Workspace(std::unique_ptr<Stream> stream);

  Stream& stream() { return *stream_; }

  // At least this many bytes, aligned to 256, for one kernel of the queue to use as it likes.
  std::byte* scratch(int64_t bytes);

  // Zeros, which a kernel must leave as zeros.
  uint32_t* counters() { return reinterpret_cast<uint32_t*>(counters_.get()); }

  // As in Queue. The first call under a key runs `work` as it is, which sizes the scratch memory
  // and loads the kernels. The second records it.
  void replay(int64_t key, const std::function<void()>& work);
  void forget_recordings();

 private:
  std::unique_ptr<Stream> stream_;
  Buffer counters_;
  Buffer scratch_;
  int64_t scratch_bytes_ = 0;
  // Empty for a key that has run but is not recorded.
  std::map<int64_t, std::function<void()>> recordings_;
  bool is_recording_ = false;
};

}  // namespace shardlm::gpu
