#include "device/cuda/cuda_stream.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "device/cuda/matmul/cublas.h"
#include "device/cuda/status.h"

namespace shardlm::gpu {
namespace {

// The driver queues about a thousand.
constexpr int most_unwatched_launches = 256;

class CudaStream final : public Stream {
 public:
  CudaStream(int ordinal, GpuTraits traits) : ordinal_(ordinal), traits_(traits) {
    check(cudaSetDevice(ordinal), "choosing a GPU");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
    stream_.reset(stream);
  }

  GpuTraits traits() const override { return traits_; }

  // A launch into a full queue would wait inside the driver.
  void* handle() override {
    if (waiter_ && !is_recording_ && ++launches_since_sync_ > most_unwatched_launches) sync();
    return current();
  }

  Buffer allocate(int64_t bytes) override { return allocate_on(ordinal_, bytes); }

  Buffer allocate_pinned(int64_t bytes) override {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes), "pinning host memory");
    // cudaFreeHost waits for the GPU's copies first.
    return {static_cast<std::byte*>(memory), [](std::byte* data) { cudaFreeHost(data); }};
  }

  void copy(const Tensor& source, const Tensor& target) override {
    const bool is_dense = source.stride == source.columns && target.stride == target.columns;
    if (is_dense || source.rows == 1) {
      check(cudaMemcpyAsync(target.data, source.data, source.rows * source.row_bytes(),
                            cudaMemcpyDefault, current()),
            "copying");
    } else {
      check(
          cudaMemcpy2DAsync(target.data, target.stride_bytes(), source.data, source.stride_bytes(),
                            source.row_bytes(), source.rows, cudaMemcpyDefault, current()),
          "copying");
    }
  }

  void multiply(const Matmul& matmul) override {
    if (!cublas_) cublas_.emplace(*this);
    cublas_->multiply(matmul);
  }

  std::function<void()> record(const std::function<void()>& work) override {
    using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;
    check(cudaStreamBeginCapture(current(), cudaStreamCaptureModeThreadLocal), "recording a step");
    cudaGraph_t captured = nullptr;
    is_recording_ = true;
    try {
      work();
    } catch (...) {
      is_recording_ = false;
      cudaStreamEndCapture(stream_.get(), &captured);
      const Graph discarded(captured);
      throw;
    }
    is_recording_ = false;
    check(cudaStreamEndCapture(stream_.get(), &captured), "recording a step");
    const Graph graph(captured);
    cudaGraphExec_t instance = nullptr;
    check(cudaGraphInstantiate(&instance, graph.get()), "recording a step");
    return [this, owner = std::shared_ptr<CUgraphExec_st>(instance, cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(owner.get(), current()), "replaying a step");
    };
  }

  void sync() override {
    launches_since_sync_ = 0;
    cudaStream_t stream = current();
    if (waiter_) waiter_([stream] { return cudaStreamQuery(stream) != cudaErrorNotReady; });
    check(cudaStreamSynchronize(stream), "running kernels");
  }

  void wait_through(Waiter waiter) override { waiter_ = std::move(waiter); }

 private:
  // The runtime keeps a current GPU for each thread, and any thread may use the stream.
  cudaStream_t current() const {
    check(cudaSetDevice(ordinal_), "choosing a GPU");
    return stream_.get();
  }

  int ordinal_;
  GpuTraits traits_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::optional<Cublas> cublas_;
  Waiter waiter_;
  bool is_recording_ = false;
  int launches_since_sync_ = 0;
};

}  // namespace

Buffer allocate_on(int ordinal, int64_t bytes) {
  check(cudaSetDevice(ordinal), "choosing a GPU");
  const std::string doing = fmt::format("allocating {} MiB", divide_up(bytes, mebibyte));
  void* memory = nullptr;
  check(cudaMalloc(&memory, std::max<int64_t>(bytes, 1)), doing.c_str());
  // cudaFree waits for the GPU's kernels first.
  Buffer buffer(static_cast<std::byte*>(memory), [](std::byte* data) { cudaFree(data); });
  check(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread), doing.c_str());
  check(cudaStreamSynchronize(cudaStreamPerThread), doing.c_str());
  return buffer;
}

std::unique_ptr<Stream> create_cuda_stream(int ordinal, GpuTraits traits) {
  return std::make_unique<CudaStream>(ordinal, traits);
}

}  // namespace shardlm::gpu
