// A queue that runs nothing, for learning what some work would need.
#pragma once

#include "device/device.h"

namespace shardlm {

class IdleQueue : public Queue {
 public:
  void upload(const Tensor& /*host*/, const Tensor& /*target*/) override {}
  void download(const Tensor& /*source*/, const Tensor& /*host*/) override {}
  void upload_rows(const Tensor& /*host*/, const Matrix& /*target*/, int64_t /*row*/) override {}
  void run(const Embed& /*kernel*/) override {}
  void run(const SelectRows& /*kernel*/) override {}
  void run(const Linear& /*kernel*/) override {}
  void run(const RopeAngles& /*kernel*/) override {}
  void run(const Attention& /*kernel*/) override {}
  void run(const TopCandidates& /*kernel*/) override {}
  void run(const TrainingKernel& /*kernel*/) override {}
  void run(const HostKernel& /*kernel*/) override {}
  void sync() override {}
};

}  // namespace shardlm
