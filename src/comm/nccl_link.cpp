#include "comm/nccl_link.h"

#include <fmt/format.h>
#include <nccl.h>

#include <functional>
#include <stdexcept>
#include <utility>

#include "comm/exchange.h"
#include "device/cuda/exchange.h"
#include "device/cuda/gpu_queue.h"

namespace shardlm {
namespace {

void check(ncclResult_t result, const char* doing) {
  if (result != ncclSuccess) {
    throw LinkError(fmt::format("NCCL failed while {}: {}. NCCL_DEBUG=WARN tells more", doing,
                                ncclGetErrorString(result)));
  }
}

class NcclLink final : public TensorLink {
 public:
  NcclLink(Communicator& communicator, Device& device, gpu::GpuQueue& queue)
      : communicator_(communicator),
        queue_(queue),
        stream_(static_cast<cudaStream_t>(queue.workspace().stream().handle())),
        rank_(communicator.rank()),
        spent_ns_(device.allocate(sizeof(int64_t), MemoryUse::dense)) {
    ncclUniqueId id{};
    agree(communicator, [&] {
      if (rank_ == 0) check(ncclGetUniqueId(&id), "starting");
    });
    broadcast_value(communicator, id, 0);
    // The allocation above made the rank's GPU the current one, which NCCL takes.
    check(ncclCommInitRank(&ranks_, communicator.size(), id, rank_), "connecting the ranks");
    queue_.workspace().stream().wait_through([this](const auto& is_idle) { wait(is_idle); });
  }

  NcclLink(const NcclLink&) = delete;
  NcclLink& operator=(const NcclLink&) = delete;

  ~NcclLink() override {
    queue_.workspace().stream().wait_through({});
    disconnect();
  }

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    // A packed copy of training's flat buffers would take more memory than is set aside.
    if (tensor.rows == 1 && tensor.row_bytes() > mebibyte) {
      for_each_share(tensor, columns, "gathering", [this](const Tensor& share, int owner) {
        return ncclBroadcast(share.data, share.data, share.row_bytes(), ncclUint8, owner, ranks_,
                             stream_);
      });
      return;
    }
    gpu::gather_columns(
        queue_.workspace(), tensor, columns, rank_, clock(),
        [this](std::byte* data, int64_t bytes) {
          check(ncclAllGather(data + (rank_ * bytes), data, bytes, ncclUint8, ranks_, stream_),
                "gathering");
        });
  }

  // As integers, zeros plus one rank's bits are those bits, in any order.
  void merge(const Tensor& tensor) override {
    gpu::reduce_whole(queue_.workspace(), tensor, clock(), [this](std::byte* data, int64_t bytes) {
      check(
          ncclAllReduce(data, data, bytes / sizeof(uint32_t), ncclUint32, ncclSum, ranks_, stream_),
          "merging");
    });
  }

  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    for_each_share(vector, columns, "reducing", [this](const Tensor& share, int owner) {
      return ncclReduce(share.data, share.data, share.columns, ncclFloat32, ncclSum, owner, ranks_,
                        stream_);
    });
  }

  bool is_replayable() const override { return true; }

  double seconds_spent() const override {
    int64_t spent_ns = 0;
    queue_.download(Tensor::dense(clock(), DType::i32, 1, 2),
                    Tensor::dense(&spent_ns, DType::i32, 1, 2));
    queue_.sync();
    return static_cast<double>(spent_ns) * 1e-9;
  }

 private:
  // A collective that a rank never joins would keep the GPU busy for ever, and block every call
  // that waits for it, such as freeing memory.
  void wait(const std::function<bool()>& is_idle) {
    if (ranks_ == nullptr) return;
    try {
      communicator_.wait_until([&] {
        if (is_idle()) return true;
        ncclResult_t state = ncclSuccess;
        check(ncclCommGetAsyncError(ranks_, &state), "exchanging");
        if (state != ncclInProgress) check(state, "exchanging");
        return false;
      });
    } catch (...) {
      disconnect();
      throw;
    }
  }

  void disconnect() {
    if (ranks_ == nullptr) return;
    // NCCL waits until no graph holds one of its collectives.
    queue_.workspace().forget_recordings();
    // Unlike ncclCommDestroy, this does not wait for a rank that has failed.
    ncclCommAbort(std::exchange(ranks_, nullptr));
  }

  // Runs a collective in place on each rank's share of one row, all as one group.
  void for_each_share(const Tensor& vector, const Split& columns, const char* doing,
                      const std::function<ncclResult_t(const Tensor&, int)>& collective) {
    gpu::run_timed(queue_.workspace(), clock(), [&] {
      check(ncclGroupStart(), doing);
      for (int owner = 0; owner < columns.parts(); ++owner) {
        const Tensor share = vector.slice_columns(columns.share(owner));
        if (!share.empty()) check(collective(share, owner), doing);
      }
      check(ncclGroupEnd(), doing);
    });
  }

  int64_t* clock() const { return reinterpret_cast<int64_t*>(spent_ns_.get()); }

  Communicator& communicator_;
  gpu::GpuQueue& queue_;
  // A kernel of ours precedes each collective, and makes the GPU the thread's current one.
  cudaStream_t stream_;
  int rank_;
  Buffer spent_ns_;
  ncclComm_t ranks_ = nullptr;
};

}  // namespace

std::unique_ptr<TensorLink> link_through_nccl(Communicator& communicator, Device& device,
                                              Queue& queue) {
  auto* gpu_queue = dynamic_cast<gpu::GpuQueue*>(&queue);
  if (gpu_queue == nullptr) return nullptr;
  return std::make_unique<NcclLink>(communicator, device, *gpu_queue);
}

}  // namespace shardlm
