// NCCL with one rank, which is all that it allows on one GPU.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstdlib>
#include <functional>
#include <future>
#include <numeric>
#include <thread>
#include <vector>

#include "base/error.h"
#include "comm/nccl_link.h"
#include "device/cuda/cuda_device.h"
#include "device/cuda/gpu_queue.h"

namespace shardlm::test {
namespace {

class Nccl : public testing::Test {
 protected:
  void SetUp() override {
    try {
      device = open_cuda_device(0);
    } catch (const InputError& error) {
      if (std::getenv("SHARDLM_REQUIRE_GPU") != nullptr) FAIL() << error.what();
      GTEST_SKIP() << error.what();
    }
    queue = device->create_queue();
    link = link_through_nccl(*communicator, *device, *queue);
    ASSERT_NE(link, nullptr);
  }

  std::unique_ptr<Communicator> communicator = single_communicator();
  std::unique_ptr<Device> device;
  std::unique_ptr<Queue> queue;
  std::unique_ptr<TensorLink> link;
};

TEST_F(Nccl, OneRankKeepsItsTensorInAndOutOfReplays) {
  constexpr int64_t rows = 3;
  constexpr int64_t stride = 1001;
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

TEST_F(Nccl, AnotherThreadReducesAndGathersWhatAnotherQueueWrote) {
  constexpr int64_t size = mebibyte + 3;
  const auto compute = device->create_queue();
  const Buffer memory = device->allocate(size * sizeof(float), MemoryUse::dense);
  const Tensor vector = Tensor::dense(memory.get(), DType::f32, 1, size);
  std::vector<float> sent(size);
  std::iota(sent.begin(), sent.end(), 0);
  compute->upload(Tensor::dense(sent.data(), DType::f32, 1, size), vector);
  compute->sync();

  for (const auto collective : {&TensorLink::reduce_scatter, &TensorLink::all_gather_columns}) {
    const double before_s = link->seconds_spent();
    std::async(std::launch::async, [&] {
      std::invoke(collective, *link, vector, Split::even(size, 1));
      queue->sync();
    }).get();
    EXPECT_GT(link->seconds_spent(), before_s);
  }
  std::vector<float> received(size);
  compute->download(vector, Tensor::dense(received.data(), DType::f32, 1, size));
  compute->sync();
  EXPECT_TRUE(received == sent);
}

// Work that outlasts the deadline stands in for a collective that a rank never joins.
TEST_F(Nccl, AWaitEndsAtTheDeadline) {
  using namespace std::chrono_literals;
  communicator->set_wait_policy({.timeout = 50ms});
  auto* stream = dynamic_cast<gpu::GpuQueue&>(*queue).workspace().stream().handle();
  const auto stall = [](void* /*unused*/) { std::this_thread::sleep_for(1s); };
  ASSERT_EQ(cudaLaunchHostFunc(static_cast<cudaStream_t>(stream), stall, nullptr), cudaSuccess);
  EXPECT_THROW(queue->sync(), RankTimeout);
}

}  // namespace
}  // namespace shardlm::test
