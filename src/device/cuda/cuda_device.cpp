#include "device/cuda/cuda_device.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>

#include "base/error.h"
#include "device/cuda/cuda_stream.h"
#include "device/cuda/gpu_queue.h"
#include "device/cuda/launchers.h"
#include "device/cuda/status.h"

namespace shardlm {
namespace {

constexpr int64_t pinned_bytes = 16 * mebibyte;
// For a queue's scratch memory and graphs, and for what cuBLASLt and NCCL load and allocate.
constexpr int64_t reserved_bytes =
    gpu::most_sums_bytes + gpu::most_widened_bytes + (512 * mebibyte);

int count_gpus() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    throw InputError(
        "--device cuda: this host has no NVIDIA driver (libcuda.so.1). Install one, or use "
        "--device cpu");
  }
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorInsufficientDriver) {
    throw InputError(
        "--device cuda: the NVIDIA driver supports CUDA {}.{}, and this build needs {}.0. Update "
        "the driver, or use --device cpu",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (status != cudaSuccess || count == 0) {
    throw InputError(
        "--device cuda: found no usable GPU ({}). Check nvidia-smi and CUDA_VISIBLE_DEVICES, or "
        "use --device cpu",
        cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
  }
  return count;
}

gpu::GpuTraits traits_of(const cudaDeviceProp& properties) {
  // Every supported GPU has this much, and a matrix's stream needs it.
  constexpr int64_t least_shared_bytes = 99 * 1024;
  // The driver takes 1 KiB for each block, and a small third one may be there too.
  const int64_t half = (static_cast<int64_t>(properties.sharedMemPerMultiprocessor) / 2) - 2048;
  const gpu::Architecture architecture = gpu::architecture_in_use();
  return {.multiprocessors = properties.multiProcessorCount,
          .overlaps_kernels = architecture.version >= 90,
          .has_warpgroups = architecture.has_warpgroups,
          .overlapped_shared_bytes = std::max(half, least_shared_bytes)};
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal) : ordinal_(ordinal) {
    gpu::check(cudaGetDeviceProperties(&properties_, ordinal), "opening the GPU");
    if (properties_.major < 8) {
      throw InputError(
          "--device cuda: the {} has compute capability {}.{}, and 8.0 (Ampere) or newer is "
          "needed. Choose another GPU with CUDA_VISIBLE_DEVICES, or use --device cpu",
          description(), properties_.major, properties_.minor);
    }
    gpu::check(cudaSetDevice(ordinal), "opening the GPU");
    traits_ = traits_of(properties_);
  }

  std::string description() const override { return properties_.name; }
  bool is_host() const override { return false; }

  std::string memory_id() const override {
    std::string id = "GPU-";
    for (const char byte : properties_.uuid.bytes) {
      id += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    }
    return id;
  }

  MemoryBudget memory_budget() const override {
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    gpu::check(cudaSetDevice(ordinal_), "choosing a GPU");
    gpu::check(cudaMemGetInfo(&free_bytes, &total_bytes), "asking for the free memory");
    return {
        .available_bytes = std::max<int64_t>(static_cast<int64_t>(free_bytes) - reserved_bytes, 0),
        .limited_by = fmt::format("the free memory of the {}", description())};
  }

  Buffer allocate(int64_t bytes, MemoryUse /*use*/) override {
    return gpu::allocate_on(ordinal_, bytes);
  }

  std::unique_ptr<Queue> create_queue() override {
    return std::make_unique<gpu::GpuQueue>(gpu::create_cuda_stream(ordinal_, traits_),
                                           pinned_bytes);
  }

 private:
  int ordinal_;
  cudaDeviceProp properties_{};
  gpu::GpuTraits traits_;
};

}  // namespace

std::unique_ptr<Device> open_cuda_device(int local_rank) {
  return std::make_unique<CudaDevice>(local_rank % count_gpus());
}

}  // namespace shardlm
