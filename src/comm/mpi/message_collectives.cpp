// Everything passes through one buffer. That packs strided rows, keeps MPI's counts within an int,
// and leaves a request that timed out with no pointer into the caller's memory.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <tuple>
#include <vector>

#include "comm/mpi/collectives.h"
#include "comm/mpi/pieces.h"

namespace shardlm {
namespace {

constexpr int64_t buffer_bytes = 8 * mebibyte;

class MessageCollectives final : public Collectives {
 public:
  using Collectives::Collectives;

  ~MessageCollectives() override {
    // A collective cannot be cancelled, so MPI may still use these.
    if (group().has_timed_out()) std::ignore = lent_.release();
  }

  void barrier() override { group().barrier(); }

  void broadcast(std::span<std::byte> bytes, int root, Patience patience) override {
    if (rank() == root) patience = Patience::limited;
    do {
      const auto piece = bytes.first(std::min(buffer_bytes, std::ssize(bytes)));
      bytes = bytes.subspan(piece.size());
      if (rank() == root) std::ranges::copy(piece, buffer());
      // MPI may skip a broadcast of nothing, but the others are to wait for the root.
      const auto count = static_cast<int>(std::max<size_t>(piece.size(), 1));
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Ibcast(buffer(), count, MPI_BYTE, root, group().handle(), &request));
      group().wait(request, patience);
      if (rank() != root) std::copy_n(buffer(), piece.size(), piece.begin());
      patience = Patience::limited;
    } while (!bytes.empty());
  }

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    gather(tensor, columns, /*is_for_all=*/true);
  }

  void gather_columns(const Tensor& tensor, const Split& columns) override {
    gather(tensor, columns, /*is_for_all=*/false);
  }

  void merge(const Tensor& tensor) override {
    for (int64_t offset = 0; offset < dense_bytes(tensor); offset += buffer_bytes) {
      const Piece piece(tensor, offset, buffer_bytes);
      piece.copy_to(buffer());
      // MPI reduces wide elements faster. The bytes past the piece's end are never read.
      const auto words = static_cast<int>(divide_up(piece.size(), sizeof(uint64_t)));
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Iallreduce(MPI_IN_PLACE, buffer(), words, MPI_UINT64_T, MPI_BOR,
                               group().handle(), &request));
      group().wait(request);
      piece.copy_from(buffer());
    }
  }

  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    const int64_t float_bytes = size_of(vector.dtype);
    const int64_t capacity = buffer_bytes / (size() + 1) / float_bytes * float_bytes;
    const int64_t largest = largest_share_bytes(vector, columns);
    for (int64_t offset = 0; offset < largest; offset += capacity) {
      const auto piece_of = [&](int owner) {
        return Piece(vector.slice_columns(columns.share(owner)), offset, capacity);
      };
      std::byte* next = buffer();
      for (int owner = 0; owner < size(); ++owner) {
        const Piece piece = piece_of(owner);
        piece.copy_to(next);
        next += piece.size();
        lent_->counts[owner] = static_cast<int>(piece.size() / float_bytes);
      }
      MPI_Request request = MPI_REQUEST_NULL;
      // Not in place: with uneven counts, MPICH then copies between ranges that overlap.
      std::byte* sums = buffer() + (size() * capacity);
      check_mpi(MPI_Ireduce_scatter(buffer(), sums, lent_->counts.data(),
                                    vector.dtype == DType::f64 ? MPI_DOUBLE : MPI_FLOAT, MPI_SUM,
                                    group().handle(), &request));
      group().wait(request);
      piece_of(rank()).copy_from(sums);
    }
  }

 private:
  // The memory that requests point to.
  struct Lent {
    explicit Lent(int ranks) : counts(ranks), starts(ranks) {}

    // Only the pages that get written take up memory.
    std::unique_ptr<std::byte[]> buffer = std::make_unique_for_overwrite<std::byte[]>(buffer_bytes);
    std::vector<int> counts;
    std::vector<int> starts;
  };

  std::byte* buffer() const { return lent_->buffer.get(); }

  void gather(const Tensor& tensor, const Split& columns, bool is_for_all) {
    std::vector<int>& counts = lent_->counts;
    std::vector<int>& starts = lent_->starts;
    const int64_t capacity = buffer_bytes / size();
    const int64_t largest = largest_share_bytes(tensor, columns);
    for (int64_t offset = 0; offset < largest; offset += capacity) {
      const auto piece_of = [&](int owner) {
        return Piece(tensor.slice_columns(columns.share(owner)), offset, capacity);
      };
      for (int owner = 0; owner < size(); ++owner) {
        counts[owner] = static_cast<int>(piece_of(owner).size());
        starts[owner] = owner == 0 ? 0 : starts[owner - 1] + counts[owner - 1];
      }
      std::byte* own = buffer() + starts[rank()];
      piece_of(rank()).copy_to(own);
      MPI_Request request = MPI_REQUEST_NULL;
      if (is_for_all) {
        check_mpi(MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, buffer(), counts.data(),
                                  starts.data(), MPI_BYTE, group().handle(), &request));
      } else {
        check_mpi(MPI_Igatherv(rank() == 0 ? MPI_IN_PLACE : own, counts[rank()], MPI_BYTE, buffer(),
                               counts.data(), starts.data(), MPI_BYTE, 0, group().handle(),
                               &request));
      }
      group().wait(request);
      for (int owner = 0; owner < size() && (is_for_all || rank() == 0); ++owner) {
        if (owner != rank()) piece_of(owner).copy_from(buffer() + starts[owner]);
      }
    }
  }

  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>(size());
};

}  // namespace

std::unique_ptr<Collectives> message_collectives(MpiGroup& group) {
  return std::make_unique<MessageCollectives>(group);
}

}  // namespace shardlm
