// Cuts the Attention kernel into tasks for a queue's threads.
#pragma once

#include <cstdint>
#include <vector>

#include "device/cpu/kernel_context.h"
#include "device/cpu/simd_kernels.h"

namespace shardlm {

class AttentionTasks {
 public:
  AttentionTasks(KernelContext& context, const SimdKernels& simd)
      : context_(context), simd_(simd) {}

  void run(const Attention& kernel);

 private:
  struct SegmentTask {
    const QueryBlock* block;
    int64_t segment;
    // In floats, from the start of all digests.
    int64_t offset;
  };

  void list_blocks(const Attention& kernel, int64_t block_size);
  void share_segments(const Attention& kernel);

  KernelContext& context_;
  const SimdKernels& simd_;
  std::vector<QueryBlock> blocks_;
  std::vector<SegmentTask> segment_tasks_;
  std::vector<int64_t> block_offsets_;
};

}  // namespace shardlm
