// A Queue on a GPU's stream.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "device/cuda/transfers.h"
#include "device/cuda/workspace.h"
#include "device/device.h"

namespace shardlm::gpu {

class GpuQueue final : public Queue {
 public:
  GpuQueue(std::unique_ptr<Stream> stream, int64_t pinned_bytes);

  Workspace& workspace() { return workspace_; }

  void upload(const Tensor& host, const Tensor& target) override;
  void download(const Tensor& source, const Tensor& host) override;
  void upload_rows(const Tensor& host, const Matrix& target, int64_t first_row) override;
  void upload_coded_rows(const ReadCodedRows& read, Range rows, const Matrix& target,
                         int64_t first_row) override;

  void run(const Kernel& kernel) override;
  void replay(int64_t key, const std::function<void()>& work) override;
  void sync() override;

 private:
  // `first_row` counts the padding of a gated matrix's first half.
  void store_rows(const Tensor& host, const Matrix& target, int64_t first_row);

  Workspace workspace_;
  Transfers transfers_;
  // A kernel of ours may still be writing weights, which products read without waiting.
  bool has_new_weights_ = false;
};

}  // namespace shardlm::gpu
