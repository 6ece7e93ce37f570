// The packing around NCCL's collectives, with the test in the place of NCCL and the other ranks.
#include "device/cuda/exchange.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "cuda/host_stream.h"

namespace shardlm::test {
namespace {

constexpr int64_t rows = 3;
constexpr int64_t spare_columns = 5;

// A rank whose tensor holds its share of `whole`, and zeros elsewhere.
struct Rank {
  Rank(const Tensor& whole, Range share)
      : bytes(rows * whole.stride_bytes()),
        tensor{bytes.data(), whole.dtype, rows, whole.columns, whole.stride} {
    for (int64_t row = 0; row < rows; ++row) {
      const Tensor own = whole.slice_columns(share);
      std::copy_n(own.row(row), own.row_bytes(), tensor.slice_columns(share).row(row));
    }
  }

  std::vector<std::byte> bytes;
  Tensor tensor;
  int64_t spent_ns = 0;
  gpu::Workspace workspace{std::make_unique<HostStream>()};
};

void check_gather(DType dtype, const std::vector<int64_t>& sizes) {
  const Split columns = Split::of_sizes(sizes);
  const int64_t stride = columns.total() + spare_columns;
  std::vector<uint8_t> pattern(rows * stride * size_of(dtype));
  std::iota(pattern.begin(), pattern.end(), 1);
  const Tensor whole{reinterpret_cast<std::byte*>(pattern.data()), dtype, rows, columns.total(),
                     stride};

  // Each rank in turn adds its slot and receives all so far, so the second round is complete.
  std::vector<std::byte> slots;
  for (const bool is_complete : {false, true}) {
    for (int index = 0; index < columns.parts(); ++index) {
      Rank rank(whole, columns.share(index));
      const auto all_gather = [&](std::byte* data, int64_t bytes) {
        rank.workspace.stream().sync();
        slots.resize(columns.parts() * bytes);
        std::copy_n(data + (index * bytes), bytes, slots.data() + (index * bytes));
        std::ranges::copy(slots, data);
      };
      gpu::gather_columns(rank.workspace, rank.tensor, columns, index, &rank.spent_ns, all_gather);
      if (!is_complete) continue;
      rank.workspace.stream().sync();
      EXPECT_TRUE(rank.bytes == Rank(whole, {0, columns.total()}).bytes) << "rank " << index;
    }
  }
}

TEST(GpuExchange, GathersUnevenAndEmptyShares) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    check_gather(dtype, {7});
    check_gather(dtype, {1, 0, 300, 2});
    check_gather(dtype, {0, 3, 0});
  }
}

TEST(GpuExchange, GathersMoreSharesThanOneKernelMoves) {
  std::vector<int64_t> sizes(18);
  std::iota(sizes.begin(), sizes.end(), 0);
  check_gather(DType::bf16, sizes);
}

TEST(GpuExchange, ReducesAStridedTensorAsDenseBytes) {
  std::vector<int32_t> values{1, 2, -1, 3, 4, -1};
  const Tensor tensor{reinterpret_cast<std::byte*>(values.data()), DType::i32, 2, 2, 3};
  gpu::Workspace workspace(std::make_unique<HostStream>());
  int64_t spent_ns = 0;
  gpu::reduce_whole(workspace, tensor, &spent_ns, [&](std::byte* data, int64_t bytes) {
    workspace.stream().sync();
    for (int32_t& value : std::span(reinterpret_cast<int32_t*>(data), bytes / 4)) {
      value *= 10;
    }
  });
  workspace.stream().sync();
  EXPECT_EQ(values, (std::vector{10, 20, -1, 30, 40, -1}));
}

}  // namespace
}  // namespace shardlm::test
