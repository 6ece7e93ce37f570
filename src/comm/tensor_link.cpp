#include "comm/tensor_link.h"

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/stopwatch.h"
#include "comm/exchange.h"
#include "comm/nccl_link.h"
#include "comm/profiled.h"

namespace shardlm {
namespace {

class LoneLink final : public TensorLink {
 public:
  void all_gather_columns(const Tensor& /*tensor*/, const Split& /*columns*/) override {}
  void merge(const Tensor& /*tensor*/) override {}
  void reduce_scatter(const Tensor& /*vector*/, const Split& /*columns*/) override {}
  bool is_replayable() const override { return true; }
  double seconds_spent() const override { return 0; }
};

class DirectLink final : public TensorLink {
 public:
  explicit DirectLink(Communicator& communicator) : communicator_(communicator) {}

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    const Stopwatch stopwatch;
    communicator_.all_gather_columns(tensor, columns);
    spent_s_ += stopwatch.seconds();
  }

  void merge(const Tensor& tensor) override {
    const Stopwatch stopwatch;
    communicator_.merge(tensor);
    spent_s_ += stopwatch.seconds();
  }

  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    const Stopwatch stopwatch;
    communicator_.reduce_scatter(vector, columns);
    spent_s_ += stopwatch.seconds();
  }

  bool is_replayable() const override { return false; }
  double seconds_spent() const override { return spent_s_; }

 private:
  Communicator& communicator_;
  double spent_s_ = 0;
};

// Copies to the host and back. The sync also waits for earlier kernels, so it is not timed.
class StagedLink final : public TensorLink {
 public:
  StagedLink(Communicator& communicator, Queue& queue)
      : communicator_(communicator), queue_(queue) {}

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    if (tensor.empty()) return;
    const Tensor host = stage(tensor, columns.share(communicator_.rank()));
    const Stopwatch stopwatch;
    communicator_.all_gather_columns(host, columns);
    queue_.upload(host, tensor);
    spent_s_ += stopwatch.seconds();
  }

  void merge(const Tensor& tensor) override {
    if (tensor.empty()) return;
    const Tensor host = stage(tensor, {0, tensor.columns});
    const Stopwatch stopwatch;
    communicator_.merge(host);
    queue_.upload(host, tensor);
    spent_s_ += stopwatch.seconds();
  }

  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    if (vector.empty()) return;
    const Tensor host = stage(vector, {0, vector.columns});
    const Stopwatch stopwatch;
    communicator_.reduce_scatter(host, columns);
    const Range own = columns.share(communicator_.rank());
    if (!own.empty()) queue_.upload(host.slice_columns(own), vector.slice_columns(own));
    spent_s_ += stopwatch.seconds();
  }

  bool is_replayable() const override { return false; }
  double seconds_spent() const override { return spent_s_; }

 private:
  // A host tensor of the same shape, with those columns filled in.
  Tensor stage(const Tensor& tensor, Range columns) {
    const int64_t bytes = tensor.rows * tensor.row_bytes();
    if (std::ssize(staging_) < bytes) staging_.resize(bytes);
    const Tensor host = Tensor::dense(staging_.data(), tensor.dtype, tensor.rows, tensor.columns);
    if (!columns.empty()) {
      queue_.download(tensor.slice_columns(columns), host.slice_columns(columns));
    }
    queue_.sync();
    return host;
  }

  Communicator& communicator_;
  Queue& queue_;
  std::vector<std::byte> staging_;
  double spent_s_ = 0;
};

bool each_rank_has_its_own(Communicator& communicator, const Device& device) {
  const std::vector<std::string> ids = all_gather_sequences(communicator, device.memory_id());
  std::set<std::pair<int, std::string>> devices;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    devices.emplace(communicator.host_of(rank), ids[rank]);
  }
  return std::ssize(devices) == communicator.size();
}

std::unique_ptr<TensorLink> link_several(Communicator& communicator, Device& device, Queue& queue) {
  if (device.is_host()) return std::make_unique<DirectLink>(communicator);
  if (each_rank_has_its_own(communicator, device)) {
    if (auto link = link_through_nccl(communicator, device, queue)) return link;
  }
  return std::make_unique<StagedLink>(communicator, queue);
}

}  // namespace

std::unique_ptr<TensorLink> link_ranks(Communicator& communicator, Device& device, Queue& queue) {
  if (communicator.size() == 1) return std::make_unique<LoneLink>();
  return profiled_link(queue, [&](Queue& own) { return link_several(communicator, device, own); });
}

}  // namespace shardlm
