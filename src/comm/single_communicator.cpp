#include "comm/communicator.h"

#include "base/error.h"
#include "comm/polling.h"

namespace shardlm {
namespace {

class SingleCommunicator final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 1; }
  int host_of(int /*rank*/) const override { return 0; }
  void set_wait_policy(const WaitPolicy& policy) override { policy_ = policy; }

  void wait_until(const std::function<bool()>& is_done) override {
    if (!poll_until(is_done, policy_.style, policy_.timeout))
      throw RankTimeout("no answer in time");
  }

  void barrier() override {}
  void broadcast(std::span<std::byte> /*bytes*/, int /*root*/) override {}
  void broadcast_when_ready(std::span<std::byte> /*bytes*/, int /*root*/) override {}
  void all_gather_columns(const Tensor& /*tensor*/, const Split& /*columns*/) override {}
  void merge(const Tensor& /*tensor*/) override {}
  void reduce_scatter(const Tensor& /*vector*/, const Split& /*columns*/) override {}
  void gather_columns(const Tensor& /*tensor*/, const Split& /*columns*/) override {}
  void send(std::span<const std::byte> /*bytes*/, int /*target*/) override { lack_peer(); }
  void send_when_ready(std::span<const std::byte> /*bytes*/, int /*target*/) override {
    lack_peer();
  }
  void receive(std::span<std::byte> /*bytes*/, int /*source*/) override { lack_peer(); }
  void receive_when_ready(std::span<std::byte> /*bytes*/, int /*source*/) override { lack_peer(); }
  std::unique_ptr<Communicator> subgroup(int /*group*/) override { return single_communicator(); }
  Traffic traffic() const override { return {}; }

 private:
  static void lack_peer() { invariant(false, "a message is for another rank"); }

 private:
  WaitPolicy policy_;
};

}  // namespace

std::unique_ptr<Communicator> single_communicator() {
  return std::make_unique<SingleCommunicator>();
}

}  // namespace shardlm
