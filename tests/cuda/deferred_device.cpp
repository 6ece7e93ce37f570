#include "cuda/deferred_device.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "base/error.h"

namespace shardlm::test {
namespace {

// What a host tensor held at one moment.
class Snapshot {
 public:
  explicit Snapshot(const Tensor& host) : shape_(host), bytes_(host.rows * host.row_bytes()) {
    for (int64_t row = 0; row < host.rows; ++row) {
      std::copy_n(host.row(row), host.row_bytes(), tensor().row(row));
    }
  }

  Tensor tensor() {
    return Tensor::dense(bytes_.data(), shape_.dtype, shape_.rows, shape_.columns);
  }

 private:
  Tensor shape_;
  std::vector<std::byte> bytes_;
};

class DeferredQueue final : public Queue {
 public:
  DeferredQueue(std::unique_ptr<Queue> inner, int64_t& repeats)
      : inner_(std::move(inner)), repeats_(repeats) {}

  void upload(const Tensor& host, const Tensor& target) override {
    defer_copy(
        [this, rows = Snapshot(host), target]() mutable { inner_->upload(rows.tensor(), target); });
  }

  void download(const Tensor& source, const Tensor& host) override {
    defer_copy([this, source, host] { inner_->download(source, host); });
  }

  void upload_rows(const Tensor& host, const Matrix& target, int64_t first_row) override {
    defer_copy([this, rows = Snapshot(host), target, first_row]() mutable {
      inner_->upload_rows(rows.tensor(), target, first_row);
    });
  }

  void upload_coded_rows(const ReadCodedRows& read, Range rows, const Matrix& target,
                         int64_t first_row) override {
    inner_->upload_coded_rows(read, rows, target, first_row);
  }

  void run(const Kernel& kernel) override {
    pending_.emplace_back([this, kernel] { inner_->run(kernel); });
  }

  void replay(int64_t key, const std::function<void()>& work) override {
    if (recordings_.contains(key)) {
      ++repeats_;
    } else {
      Tasks earlier = std::exchange(pending_, {});
      is_recording_ = true;
      work();
      is_recording_ = false;
      recordings_[key] = std::exchange(pending_, std::move(earlier));
    }
    pending_.insert(pending_.end(), recordings_[key].begin(), recordings_[key].end());
  }

  void sync() override {
    invariant(!is_recording_, "a replayed step does not sync");
    for (const auto& task : std::exchange(pending_, {})) {
      task();
    }
    inner_->sync();
  }

 private:
  using Tasks = std::vector<std::function<void()>>;

  void defer_copy(std::function<void()> copy) {
    invariant(!is_recording_, "a replayed step copies nothing to or from the host");
    pending_.push_back(std::move(copy));
  }

  std::unique_ptr<Queue> inner_;
  int64_t& repeats_;
  Tasks pending_;
  std::map<int64_t, Tasks> recordings_;
  bool is_recording_ = false;
};

class DeferredDevice final : public Device {
 public:
  DeferredDevice(std::unique_ptr<Device> inner, int64_t& repeats)
      : inner_(std::move(inner)), repeats_(repeats) {}

  std::string description() const override { return "deferred " + inner_->description(); }
  bool is_host() const override { return false; }
  std::string memory_id() const override { return inner_->memory_id(); }
  MemoryBudget memory_budget() const override { return inner_->memory_budget(); }
  Buffer allocate(int64_t bytes, MemoryUse use) override { return inner_->allocate(bytes, use); }

  std::unique_ptr<Queue> create_queue() override {
    return std::make_unique<DeferredQueue>(inner_->create_queue(), repeats_);
  }

 private:
  std::unique_ptr<Device> inner_;
  int64_t& repeats_;
};

}  // namespace

std::unique_ptr<Device> deferred(std::unique_ptr<Device> host_device, int64_t& repeats) {
  return std::make_unique<DeferredDevice>(std::move(host_device), repeats);
}

}  // namespace shardlm::test
