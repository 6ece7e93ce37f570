#include "cuda/host_stream.h"

#include <cstring>
#include <new>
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

std::vector<float> widened(const Tensor& tensor) {
  invariant(reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.stride_bytes() % 16 == 0,
            "a GEMM's rows are aligned");
  std::vector<float> values(tensor.rows * tensor.columns);
  for (int64_t row = 0; row < tensor.rows; ++row) {
    widen(tensor.dtype, tensor.row(row),
          std::span(values).subspan(row * tensor.columns, tensor.columns));
  }
  return values;
}

void run_gemm(const gpu::Gemm& gemm) {
  const std::vector<float> input = widened(gemm.input);
  const std::vector<float> weights = widened(gemm.weights);
  const std::vector<float> before = widened(gemm.output);
  const int64_t columns = gemm.input.columns;
  for (int64_t token = 0; token < gemm.output.rows; ++token) {
    for (int64_t output = 0; output < gemm.output.columns; ++output) {
      float sum = gemm.accumulate ? before[(token * gemm.output.columns) + output] : 0;
      for (int64_t column = 0; column < columns; ++column) {
        sum += input[(token * columns) + column] * weights[(output * columns) + column];
      }
      gemm.output.row<float>(token)[output] = sum;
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
  return {.multiprocessors = 3};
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

void HostStream::multiply(const gpu::Gemm& gemm) {
  enqueue([gemm] { run_gemm(gemm); });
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
