#include "comm/profiled.h"

#include <utility>
#include <variant>

#include "comm/profile.h"

namespace shardlm {
namespace {

using Span = Profile::Span;

std::string_view span_name(const Kernel& kernel) {
  if (const auto* linear = std::get_if<Linear>(&kernel)) {
    if (linear->activation != Activation::none) return "linear and activation";
    if (linear->accumulate) return "linear and add";
  }
  return std::visit([](const auto& chosen) { return chosen.name; }, kernel);
}

class ProfiledQueue final : public Queue {
 public:
  ProfiledQueue(Device& device, Profile& profile)
      : queue_(device.create_queue()), runs_later_(!device.is_host()), profile_(profile) {}

  void upload(const Tensor& host, const Tensor& target) override {
    time("upload", [&] { queue_->upload(host, target); });
  }

  void download(const Tensor& source, const Tensor& host) override {
    time("download", [&] { queue_->download(source, host); });
  }

  void upload_rows(const Tensor& host, const Matrix& target, int64_t first_row) override {
    time("pack weights", [&] { queue_->upload_rows(host, target, first_row); });
  }

  void upload_coded_rows(const ReadCodedRows& read, Range rows, const Matrix& target,
                         int64_t first_row) override {
    time("pack weights", [&] { queue_->upload_coded_rows(read, rows, target, first_row); });
  }

  void run(const Kernel& kernel) override {
    time(span_name(kernel), [&] { queue_->run(kernel); });
  }

  void sync() override { queue_->sync(); }

  template <class Work>
  void time(std::string_view name, const Work& work) {
    const Span span(profile_, name, Span::Scope::model_part);
    work();
    if (runs_later_) queue_->sync();
  }

  Queue& untimed() const { return *queue_; }
  Profile& profile() const { return profile_; }

 private:
  std::unique_ptr<Queue> queue_;
  bool runs_later_;
  Profile& profile_;
};

class ProfiledDevice final : public Device {
 public:
  ProfiledDevice(Device& device, Profile& profile) : device_(device), profile_(profile) {}

  std::string description() const override { return device_.description(); }
  bool is_host() const override { return device_.is_host(); }
  std::string memory_id() const override { return device_.memory_id(); }
  MemoryBudget memory_budget() const override { return device_.memory_budget(); }
  Buffer allocate(int64_t bytes, MemoryUse use) override { return device_.allocate(bytes, use); }

  std::unique_ptr<Queue> create_queue() override {
    return std::make_unique<ProfiledQueue>(device_, profile_);
  }

 private:
  Device& device_;
  Profile& profile_;
};

class ProfiledLink final : public TensorLink {
 public:
  ProfiledLink(std::unique_ptr<TensorLink> link, ProfiledQueue& queue)
      : link_(std::move(link)), queue_(queue) {}

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    queue_.time("all-gather", [&] { link_->all_gather_columns(tensor, columns); });
  }

  void merge(const Tensor& tensor) override {
    queue_.time("merge", [&] { link_->merge(tensor); });
  }

  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    queue_.time("reduce-scatter", [&] { link_->reduce_scatter(vector, columns); });
  }

  bool is_replayable() const override { return false; }
  double seconds_spent() const override { return link_->seconds_spent(); }

 private:
  std::unique_ptr<TensorLink> link_;
  ProfiledQueue& queue_;
};

// What a link asks of it counts as the link's time, as spans within spans are not recorded.
class ProfiledCommunicator final : public Communicator {
 public:
  ProfiledCommunicator(Communicator& communicator, Profile& profile)
      : communicator_(communicator), profile_(profile) {}
  ProfiledCommunicator(std::unique_ptr<Communicator> owned, Profile& profile)
      : owned_(std::move(owned)), communicator_(*owned_), profile_(profile) {}

  int rank() const override { return communicator_.rank(); }
  int size() const override { return communicator_.size(); }
  int host_of(int rank) const override { return communicator_.host_of(rank); }
  void set_wait_policy(const WaitPolicy& policy) override { communicator_.set_wait_policy(policy); }
  void wait_until(const std::function<bool()>& is_done) override {
    communicator_.wait_until(is_done);
  }

  void barrier() override {
    const Span span = time("barrier");
    communicator_.barrier();
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    const Span span = time("broadcast");
    communicator_.broadcast(bytes, root);
  }

  void broadcast_when_ready(std::span<std::byte> bytes, int root) override {
    const Span span = time("wait for rank 0");
    communicator_.broadcast_when_ready(bytes, root);
  }

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    const Span span = time("exchange values");
    communicator_.all_gather_columns(tensor, columns);
  }

  void merge(const Tensor& tensor) override {
    const Span span = time("exchange values");
    communicator_.merge(tensor);
  }

  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    const Span span = time("exchange values");
    communicator_.reduce_scatter(vector, columns);
  }

  void gather_columns(const Tensor& tensor, const Split& columns) override {
    const Span span = time("gather");
    communicator_.gather_columns(tensor, columns);
  }

  void send(std::span<const std::byte> bytes, int target) override {
    const Span span = time("send");
    communicator_.send(bytes, target);
  }

  void send_when_ready(std::span<const std::byte> bytes, int target) override {
    const Span span = time("send");
    communicator_.send_when_ready(bytes, target);
  }

  void receive(std::span<std::byte> bytes, int source) override {
    const Span span = time("receive");
    communicator_.receive(bytes, source);
  }

  void receive_when_ready(std::span<std::byte> bytes, int source) override {
    const Span span = time("wait for a stage");
    communicator_.receive_when_ready(bytes, source);
  }

  std::unique_ptr<Communicator> subgroup(int group) override {
    return std::make_unique<ProfiledCommunicator>(communicator_.subgroup(group), profile_);
  }

  Traffic traffic() const override { return communicator_.traffic(); }

 private:
  Span time(std::string_view name) const { return {profile_, name, Span::Scope::rank}; }

  std::unique_ptr<Communicator> owned_;
  Communicator& communicator_;
  Profile& profile_;
};

}  // namespace

std::unique_ptr<Device> profiled(Device& device, Profile& profile) {
  return std::make_unique<ProfiledDevice>(device, profile);
}

std::unique_ptr<Communicator> profiled(Communicator& communicator, Profile& profile) {
  return std::make_unique<ProfiledCommunicator>(communicator, profile);
}

std::unique_ptr<TensorLink> profiled_link(
    Queue& queue, const std::function<std::unique_ptr<TensorLink>(Queue&)>& open) {
  auto* timed = dynamic_cast<ProfiledQueue*>(&queue);
  if (timed == nullptr) return open(queue);
  return std::make_unique<ProfiledLink>(open(timed->untimed()), *timed);
}

void mark_phase(Queue& queue, std::string_view phase) {
  if (auto* timed = dynamic_cast<ProfiledQueue*>(&queue)) timed->profile().begin_phase(phase);
}

void mark_part(Queue& queue, std::string_view part) {
  if (auto* timed = dynamic_cast<ProfiledQueue*>(&queue)) timed->profile().begin_part(part);
}

}  // namespace shardlm
