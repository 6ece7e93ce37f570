// A GPU that is the host: the CUDA back end's own queue and kernels, with plain loops in the place
// of the CUDA runtime and cuBLASLt.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "device/cuda/stream.h"
#include "device/device.h"

namespace shardlm::test {

// Runs nothing until sync().
class HostStream final : public gpu::Stream {
 public:
  void enqueue(std::function<void()> work);

  gpu::GpuTraits traits() const override;
  void* handle() override { return nullptr; }
  Buffer allocate(int64_t bytes) override;
  Buffer allocate_pinned(int64_t bytes) override { return allocate(bytes); }
  void copy(const Tensor& source, const Tensor& target) override;
  void multiply(const Matmul& matmul) override;
  std::function<void()> record(const std::function<void()>& work) override;
  void sync() override;
  // The host's work always ends.
  void wait_through(Waiter /*waiter*/) override {}

 private:
  std::vector<std::function<void()>> pending_;
  bool is_recording_ = false;
};

std::unique_ptr<Device> open_stand_in_gpu();

}  // namespace shardlm::test
