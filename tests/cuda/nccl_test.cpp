// NCCL with one rank, which is all that it allows on one GPU.
#include <gtest/gtest.h>

#include <cstdlib>
#include <numeric>
#include <vector>

#include "base/error.h"
#include "comm/nccl_link.h"
#include "device/cuda/cuda_device.h"

namespace shardlm::test {
namespace {

TEST(Nccl, OneRankKeepsItsTensorInAndOutOfReplays) {
  std::unique_ptr<Device> device;
  try {
    device = open_cuda_device(0);
  } catch (const InputError& error) {
    if (std::getenv("SHARDLM_REQUIRE_GPU") != nullptr) FAIL() << error.what();
    GTEST_SKIP() << error.what();
  }
  constexpr int64_t rows = 3;
  constexpr int64_t stride = 1001;
  const auto queue = device->create_queue();
  const auto communicator = single_communicator();
  const auto link = link_through_nccl(*communicator, *device, *queue);
  ASSERT_NE(link, nullptr);
  const Buffer memory = device->allocate(rows * stride * sizeof(float), MemoryUse::dense);
  const Tensor whole = Tensor::dense(memory.get(), DType::f32, rows, stride);
  const Tensor part = whole.slice_columns({3, 700});

  for (int round = 0; round < 4; ++round) {
    std::vector<float> sent(rows * stride);
    std::iota(sent.begin(), sent.end(), round);
    std::vector<float> received(sent.size());
    queue->upload(Tensor::dense(sent.data(), DType::f32, rows, stride), whole);
    queue->replay(0, [&] {
      link->all_gather_columns(part, Split::even(part.columns, 1));
      link->merge(part);
    });
    queue->download(whole, Tensor::dense(received.data(), DType::f32, rows, stride));
    queue->sync();
    EXPECT_EQ(received, sent);
  }
  EXPECT_GT(link->seconds_spent(), 0);
}

}  // namespace
}  // namespace shardlm::test
