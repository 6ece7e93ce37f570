// A host's ranks pool their parts in their window, its first rank trades with the other hosts, and
// the window spreads what came back. So each byte crosses the network once for a host.
#include <algorithm>
#include <memory>
#include <vector>

#include "comm/mpi/collectives.h"
#include "comm/mpi/pieces.h"

namespace shardlm {
namespace {

// Of the copy in which a host adds up a piece of each rank's share.
constexpr int64_t sum_bytes = 4 * mebibyte;

class TwoLevelCollectives final : public Collectives {
 public:
  explicit TwoLevelCollectives(MpiGroup& ranks)
      : Collectives(ranks),
        neighbours_(ranks, ranks.host_of(ranks.rank())),
        within_(window_collectives(neighbours_)),
        firsts_(ranks, is_first() ? 0 : 1),
        between_(is_first() ? message_collectives(firsts_) : nullptr),
        sizes_(size()) {
    for (int rank = 0; rank < size(); ++rank) {
      if (ranks.host_of(rank) == rank) host_starts_.push_back(rank);
    }
    host_starts_.push_back(size());
  }

  void barrier() override {
    within_->barrier();
    if (between_) between_->barrier();
    within_->barrier();
  }

  void broadcast(std::span<std::byte> bytes, int root, Patience patience) override {
    const int root_host = host_index(root);
    const bool is_root_near = root_host == host_index(rank());
    if (is_root_near) within_->broadcast(bytes, root - first_rank(), patience);
    if (between_) between_->broadcast(bytes, root_host, patience);
    if (!is_root_near) within_->broadcast(bytes, 0, patience);
  }

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    const Range own = host_share(columns, host_index(rank()));
    within_->all_gather_columns(tensor.slice_columns(own), by_neighbour(columns));
    if (between_) between_->all_gather_columns(tensor, by_host(columns));
    spread(tensor.slice_columns({0, own.begin}));
    spread(tensor.slice_columns({own.end, tensor.columns}));
  }

  void gather_columns(const Tensor& tensor, const Split& columns) override {
    const Range own = host_share(columns, host_index(rank()));
    within_->gather_columns(tensor.slice_columns(own), by_neighbour(columns));
    if (between_) between_->gather_columns(tensor, by_host(columns));
  }

  void merge(const Tensor& tensor) override {
    within_->merge(tensor);
    if (between_) between_->merge(tensor);
    spread(tensor);
  }

  // In a copy, as the other shares must keep their values.
  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    const int64_t element_bytes = size_of(vector.dtype);
    const int64_t capacity = sum_bytes / element_bytes / size() * element_bytes;
    const int64_t largest = largest_share_bytes(vector, columns);
    sums_.resize(sum_bytes);
    for (int64_t offset = 0; offset < largest; offset += capacity) {
      const auto piece_of = [&](int owner) {
        return Piece(vector.slice_columns(columns.share(owner)), offset, capacity);
      };
      for (int owner = 0; owner < size(); ++owner) {
        sizes_[owner] = piece_of(owner).size() / element_bytes;
      }
      pieces_.assign_sizes(sizes_);
      const Tensor sums = Tensor::dense(sums_.data(), vector.dtype, 1, pieces_.total());
      for (int owner = 0; owner < size(); ++owner) {
        piece_of(owner).copy_to(sums.slice_columns(pieces_.share(owner)).data);
      }
      within_->reduce_scatter(sums, all_on_first(sums.columns));
      if (between_) between_->reduce_scatter(sums, by_host(pieces_));
      spread(sums.slice_columns(host_share(pieces_, host_index(rank()))));
      piece_of(rank()).copy_from(sums.slice_columns(pieces_.share(rank())).data);
    }
  }

 private:
  int first_rank() const { return group().host_of(rank()); }
  bool is_first() const { return first_rank() == rank(); }

  int host_index(int rank) const {
    return static_cast<int>(std::ranges::upper_bound(host_starts_, rank) - host_starts_.begin()) -
           1;
  }

  Range host_share(const Split& columns, int host) const {
    return {columns.share(host_starts_[host]).begin, columns.share(host_starts_[host + 1] - 1).end};
  }

  // The result lasts until the next call.
  template <class SizeOf>
  const Split& cut(int parts, const SizeOf& size_of_part) {
    for (int part = 0; part < parts; ++part) {
      sizes_[part] = size_of_part(part);
    }
    cut_.assign_sizes(std::span(sizes_).first(parts));
    return cut_;
  }

  const Split& by_neighbour(const Split& columns) {
    return cut(neighbours_.size(),
               [&](int part) { return columns.share(first_rank() + part).size(); });
  }

  const Split& by_host(const Split& columns) {
    return cut(firsts_.size(), [&](int host) { return host_share(columns, host).size(); });
  }

  const Split& all_on_first(int64_t columns) {
    return cut(neighbours_.size(), [&](int part) { return part == 0 ? columns : 0; });
  }

  // From the host's first rank to its others.
  void spread(const Tensor& tensor) {
    within_->all_gather_columns(tensor, all_on_first(tensor.columns));
  }

  MpiGroup neighbours_;
  std::unique_ptr<Collectives> within_;
  MpiGroup firsts_;
  // Only on a host's first rank.
  std::unique_ptr<Collectives> between_;
  // Each host's first rank, and then the count of ranks.
  std::vector<int> host_starts_;
  std::vector<int64_t> sizes_;
  Split cut_;
  Split pieces_;
  std::vector<std::byte> sums_;
};

}  // namespace

std::unique_ptr<Collectives> two_level_collectives(MpiGroup& group) {
  return std::make_unique<TwoLevelCollectives>(group);
}

}  // namespace shardlm
