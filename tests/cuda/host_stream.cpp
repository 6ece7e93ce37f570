#include "cuda/host_stream.h"

#include <cstring>
#include <new>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "device/cuda/gpu_queue.h"

namespace shardlm::test {
namespace {

// Exactly this many bytes, so that AddressSanitizer sees the first one too many.
Buffer allocate_zeros(int64_t bytes) {
  constexpr std::align_val_t alignment{256};
  auto* memory = static_cast<std::byte*>(::operator new(bytes, alignment));
  std::memset(memory, 0, bytes);
  return {memory, [](std::byte* data) { ::operator delete(data, alignment); }};
}

// In the order of the factor's own rows.
std::vector<float> widened(const Factor& factor) {
  const Tensor& tensor = factor.tensor;
  std::vector<float> values(tensor.rows * tensor.columns);
  std::vector<float> stored(tensor.columns);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    widen(tensor.dtype, tensor.row(row), stored);
    for (int64_t column = 0; column < tensor.columns; ++column) {
      values[factor.transposed ? (column * tensor.rows) + row : (row * tensor.columns) + column] =
          stored[column];
    }
  }
  return values;
}

void run_gemm(const Matmul& matmul) {
  const Tensor& output = matmul.output;
  for (const Tensor& tensor : {matmul.left.tensor, matmul.right.tensor, matmul.addend, output}) {
    invariant(tensor.empty() || (reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
                                 tensor.stride_bytes() % 16 == 0),
              "a GEMM's rows are aligned");
  }
  invariant(matmul.bias.empty(), "a GEMM has no bias");
  const std::vector<float> left = widened(matmul.left);
  const std::vector<float> right = widened(matmul.right);
  const std::vector<float> addend = widened({matmul.addend});
  const int64_t depth = matmul.left.columns();
  for (int64_t index = 0; index < output.rows * output.columns; ++index) {
    const int64_t row = index / output.columns;
    const int64_t column = index % output.columns;
    const float* first = &left[row * depth];
    const float dot = std::inner_product(first, first + depth, &right[column * depth], 0.0F);
    const float sum = (matmul.scale * dot) + (addend.empty() ? 0 : addend[index]);
    if (output.dtype == DType::f32) {
      output.row<float>(row)[column] = sum;
    } else {
      output.row<uint16_t>(row)[column] = bf16_from_float(sum);
    }
  }
}

class StandInGpu final : public Device {
 public:
  std::string description() const override { return "stand-in GPU"; }
  bool is_host() const override { return false; }
  std::string memory_id() const override { return description(); }
  MemoryBudget memory_budget() const override { return host_memory_budget(); }
  Buffer allocate(int64_t bytes, MemoryUse /*use*/) override { return allocate_zeros(bytes); }

  // So little pinned memory that small copies come in pieces and fill it.
  std::unique_ptr<Queue> create_queue() override {
    return std::make_unique<gpu::GpuQueue>(std::make_unique<HostStream>(), 16 * 1024);
  }
};

}  // namespace

void HostStream::enqueue(std::function<void()> work) {
  pending_.push_back(std::move(work));
}

// So few multiprocessors that small cases fall on both sides of each choice made by their number.
gpu::GpuTraits HostStream::traits() const {
  return {.multiprocessors = 3, .has_warpgroups = true, .overlapped_shared_bytes = 99 * 1024};
}

Buffer HostStream::allocate(int64_t bytes) {
  return allocate_zeros(bytes);
}

void HostStream::copy(const Tensor& source, const Tensor& target) {
  invariant(!is_recording_, "a replayed step copies nothing to or from the host");
  enqueue([source, target] {
    for (int64_t row = 0; row < source.rows; ++row) {
      std::memcpy(target.row(row), source.row(row), source.row_bytes());
    }
  });
}

void HostStream::multiply(const Matmul& matmul) {
  enqueue([matmul] { run_gemm(matmul); });
}

std::function<void()> HostStream::record(const std::function<void()>& work) {
  auto earlier = std::exchange(pending_, {});
  is_recording_ = true;
  work();
  is_recording_ = false;
  return [this, recorded = std::exchange(pending_, std::move(earlier))] {
    pending_.insert(pending_.end(), recorded.begin(), recorded.end());
  };
}

void HostStream::sync() {
  invariant(!is_recording_, "a replayed step does not sync");
  for (const auto& work : std::exchange(pending_, {})) {
    work();
  }
}

std::unique_ptr<Device> open_stand_in_gpu() {
  return std::make_unique<StandInGpu>();
}

}  // namespace shardlm::test
