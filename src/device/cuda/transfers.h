// Copies between ordinary host memory and the GPU, by way of pinned memory, so that the host need
// not wait for them.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "device/cuda/stream.h"

namespace shardlm::gpu {

class Transfers {
 public:
  Transfers(Stream& stream, int64_t pinned_bytes);

  // As in Queue.
  void upload(const Tensor& host, const Tensor& target);
  void download(const Tensor& source, const Tensor& host);
  void sync();

 private:
  struct Download {
    Tensor pinned;
    Tensor host;
  };

  // Cuts two tensors of one shape into pieces, and finds pinned memory for each.
  void for_each_piece(const Tensor& host, const Tensor& device,
                      const std::function<void(const Tensor& host, const Tensor& pinned,
                                               const Tensor& device)>& visit);

  Stream& stream_;
  int64_t pinned_bytes_;
  Buffer pinned_;
  // Since the last sync.
  int64_t used_bytes_ = 0;
  std::vector<Download> downloads_;
};

}  // namespace shardlm::gpu
