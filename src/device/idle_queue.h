// A queue that runs nothing, for learning what some work would need.
#pragma once

#include "device/device.h"

namespace shardlm {

class IdleQueue : public Queue {
 public:
  void upload(const Tensor& /*host*/, const Tensor& /*target*/) override {}
  void download(const Tensor& /*source*/, const Tensor& /*host*/) override {}
  void upload_rows(const Tensor& /*host*/, const Matrix& /*target*/, int64_t /*row*/) override {}
  void upload_coded_rows(const ReadCodedRows& /*read*/, Range /*rows*/, const Matrix& /*target*/,
                         int64_t /*first_row*/) override {}
  void run(const Kernel& /*kernel*/) override {}
  void sync() override {}
};

}  // namespace shardlm
