#include "comm/mpi/mpi_communicator.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "comm/mpi/collectives.h"
#include "comm/mpi/pieces.h"
#include "comm/polling.h"

namespace shardlm {
namespace {

constexpr int64_t letter_bytes = 8 * mebibyte;

std::unique_ptr<Collectives> choose_collectives(MpiGroup& group, Transport transport) {
  const std::vector<int>& hosts = group.hosts();
  if (transport == Transport::messages) return message_collectives(group);
  if (std::ranges::max(hosts) == 0) return window_collectives(group);
  const bool shares_a_host = std::ranges::adjacent_find(hosts) != hosts.end();
  if (shares_a_host && std::ranges::is_sorted(hosts)) return two_level_collectives(group);
  return message_collectives(group);
}

class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator(std::unique_ptr<MpiGroup> group, Transport transport)
      : group_(std::move(group)),
        transport_(transport),
        collectives_(choose_collectives(*group_, transport)) {}

  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;

  ~MpiCommunicator() override {
    // A request that timed out may still point to it.
    if (group_->has_timed_out()) std::ignore = letter_.release();
  }

  int rank() const override { return group_->rank(); }
  int size() const override { return group_->size(); }
  int host_of(int rank) const override { return group_->host_of(rank); }
  void set_wait_policy(const WaitPolicy& policy) override { group_->set_policy(policy); }
  Traffic traffic() const override { return traffic_; }

  void wait_until(const std::function<bool()>& is_done) override {
    const WaitPolicy& policy = group_->policy();
    if (!poll_until(is_done, policy.style, policy.timeout)) group_->time_out(std::nullopt);
  }

  void barrier() override {
    count(0, [&] { collectives_->barrier(); });
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    broadcast(bytes, root, Patience::limited);
  }

  void broadcast_when_ready(std::span<std::byte> bytes, int root) override {
    broadcast(bytes, root, Patience::endless);
  }

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    count(dense_bytes(tensor) - own_bytes(tensor, columns),
          [&] { collectives_->all_gather_columns(tensor, columns); });
  }

  void gather_columns(const Tensor& tensor, const Split& columns) override {
    const int64_t others_bytes = dense_bytes(tensor) - own_bytes(tensor, columns);
    count(rank() == 0 ? others_bytes : 0, [&] { collectives_->gather_columns(tensor, columns); });
  }

  void merge(const Tensor& tensor) override {
    count(dense_bytes(tensor), [&] { collectives_->merge(tensor); });
  }

  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    count((size() - 1) * own_bytes(vector, columns),
          [&] { collectives_->reduce_scatter(vector, columns); });
  }

  void send(std::span<const std::byte> bytes, int target) override {
    send(bytes, target, Patience::limited);
  }

  void send_when_ready(std::span<const std::byte> bytes, int target) override {
    send(bytes, target, Patience::endless);
  }

  void receive(std::span<std::byte> bytes, int source) override {
    receive(bytes, source, Patience::limited);
  }

  void receive_when_ready(std::span<std::byte> bytes, int source) override {
    receive(bytes, source, Patience::endless);
  }

  std::unique_ptr<Communicator> subgroup(int group) override {
    auto members = std::make_unique<MpiGroup>(*group_, group);
    if (members->size() == 1) return single_communicator();
    return std::make_unique<MpiCommunicator>(std::move(members), transport_);
  }

 private:
  template <class Call>
  void count(int64_t received_bytes, const Call& call) {
    const Stopwatch stopwatch;
    call();
    traffic_ = traffic_ + Traffic{1, received_bytes, stopwatch.seconds()};
  }

  int64_t own_bytes(const Tensor& tensor, const Split& columns) const {
    invariant(columns.parts() == size() && columns.total() == tensor.columns,
              "a gathered tensor's columns are dealt to the ranks");
    return dense_bytes(tensor.slice_columns(columns.share(rank())));
  }

  void broadcast(std::span<std::byte> bytes, int root, Patience patience) {
    count(rank() == root ? 0 : std::ssize(bytes),
          [&] { collectives_->broadcast(bytes, root, patience); });
  }

  void send(std::span<const std::byte> bytes, int target, Patience patience) {
    count(0, [&] {
      for_each_letter(bytes, [&](std::span<const std::byte> letter) {
        std::ranges::copy(letter, letter_.get());
        MPI_Request request = MPI_REQUEST_NULL;
        check_mpi(MPI_Isend(letter_.get(), static_cast<int>(letter.size()), MPI_BYTE, target, 0,
                            group_->handle(), &request));
        group_->wait(request, patience, target);
      });
    });
  }

  void receive(std::span<std::byte> bytes, int source, Patience patience) {
    count(std::ssize(bytes), [&] {
      for_each_letter(bytes, [&](std::span<std::byte> letter) {
        MPI_Request request = MPI_REQUEST_NULL;
        check_mpi(MPI_Irecv(letter_.get(), static_cast<int>(letter.size()), MPI_BYTE, source, 0,
                            group_->handle(), &request));
        group_->wait(request, std::exchange(patience, Patience::limited), source);
        std::copy_n(letter_.get(), letter.size(), letter.begin());
      });
    });
  }

  // At least one, so that an empty message is one too.
  template <class Byte, class Post>
  static void for_each_letter(std::span<Byte> bytes, const Post& post) {
    do {
      const auto letter = bytes.first(std::min(letter_bytes, std::ssize(bytes)));
      bytes = bytes.subspan(letter.size());
      post(letter);
    } while (!bytes.empty());
  }

  std::unique_ptr<MpiGroup> group_;
  Transport transport_;
  std::unique_ptr<Collectives> collectives_;
  // Only the pages that get written take up memory.
  std::unique_ptr<std::byte[]> letter_ = std::make_unique_for_overwrite<std::byte[]>(letter_bytes);
  Traffic traffic_;
};

}  // namespace

std::unique_ptr<Communicator> mpi_communicator(MPI_Comm ranks, const WaitPolicy& policy,
                                               Transport transport, int island) {
  return std::make_unique<MpiCommunicator>(std::make_unique<MpiGroup>(ranks, policy, island),
                                           transport);
}

}  // namespace shardlm
