// Collectives go in rounds. In each, a rank writes to a slot of its own, advances its counter, and
// reads the others' slots as their counters follow.
//
// A rank has two slots and uses them in turn, so nobody waits for a slot to have been read: whoever
// starts round n + 2 has seen everyone publish round n + 1, which they did after reading round n.
// That holds only because every rank waits for every other in every round.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <memory>

#include "comm/mpi/collectives.h"
#include "comm/mpi/pieces.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;

// Every rank touches the whole window, so it counts towards each one's resident memory.
constexpr int64_t window_bytes = 4 * mebibyte;
constexpr int64_t page_bytes = 4096;
constexpr int64_t line_bytes = 64;
// Pieces of this size are still in the cache when they are read.
constexpr int64_t largest_slot_bytes = mebibyte / 4;
// A wait is counted in slices, so that a suspension of any length costs one.
constexpr std::chrono::milliseconds wait_slice = 1s;

class WindowCollectives final : public Collectives {
 public:
  explicit WindowCollectives(MpiGroup& ranks)
      : Collectives(ranks),
        slot_bytes_(
            std::min(round_up(window_bytes / (2 * size()), page_bytes), largest_slot_bytes)) {
    const int64_t counters_bytes = round_up(size() * sizeof(WaitableCounter), page_bytes);
    std::byte* memory = allocate_window(counters_bytes + (2 * size() * slot_bytes_));
    counters_ = reinterpret_cast<WaitableCounter*>(memory);
    slots_ = memory + counters_bytes;
    std::construct_at(&counters_[rank()]);
    group().barrier();
  }

  ~WindowCollectives() override {
    if (group().is_in_step()) MPI_Win_free(&window_);
  }

  void barrier() override {
    publish();
    for_each_arrival([](int /*peer*/) {});
  }

  void broadcast(std::span<std::byte> bytes, int root, Patience patience) override {
    do {
      const auto piece = bytes.first(std::min(slot_bytes_, std::ssize(bytes)));
      bytes = bytes.subspan(piece.size());
      if (rank() == root) std::ranges::copy(piece, next_slot());
      publish();
      if (patience == Patience::endless) counters_[root].wait(round_, group().policy().style);
      for_each_arrival([&](int peer) {
        if (peer == root) std::copy_n(slot_of(root), piece.size(), piece.begin());
      });
      patience = Patience::limited;
    } while (!bytes.empty());
  }

  void all_gather_columns(const Tensor& tensor, const Split& columns) override {
    gather(tensor, columns, /*wants_all=*/true);
  }

  void gather_columns(const Tensor& tensor, const Split& columns) override {
    gather(tensor, columns, /*wants_all=*/rank() == 0);
  }

  void merge(const Tensor& tensor) override {
    for (int64_t offset = 0; offset < dense_bytes(tensor); offset += slot_bytes_) {
      const Piece piece(tensor, offset, slot_bytes_);
      piece.copy_to(next_slot());
      publish();
      for_each_arrival([&](int peer) { piece.or_from(slot_of(peer)); });
    }
  }

  // A slot has a cell for each other rank's share.
  void reduce_scatter(const Tensor& vector, const Split& columns) override {
    const int64_t cell_granule =
        slot_bytes_ >= size() * line_bytes ? line_bytes : size_of(vector.dtype);
    const int64_t cell_bytes = slot_bytes_ / std::max(size() - 1, 1) / cell_granule * cell_granule;
    const auto cell = [&](int writer, int owner) {
      return (owner - writer - 1 + size()) % size() * cell_bytes;
    };
    const int64_t largest = largest_share_bytes(vector, columns);
    for (int64_t offset = 0; offset < largest; offset += cell_bytes) {
      const auto piece_of = [&](int owner) {
        return Piece(vector.slice_columns(columns.share(owner)), offset, cell_bytes);
      };
      for (int owner = 0; owner < size(); ++owner) {
        if (owner != rank()) piece_of(owner).share_through(next_slot() + cell(rank(), owner));
      }
      publish();
      for_each_arrival(
          [&](int peer) { piece_of(rank()).add_from(slot_of(peer) + cell(peer, rank())); });
    }
  }

 private:
  // Rank 0 provides it all. Mappings start on pages, so every rank skips the same bytes to align.
  std::byte* allocate_window(int64_t bytes) {
    void* memory = nullptr;
    check_mpi(MPI_Win_allocate_shared(rank() == 0 ? bytes + page_bytes : 0, 1, MPI_INFO_NULL,
                                      group().handle(), static_cast<void*>(&memory), &window_));
    MPI_Aint allocated = 0;
    int unit = 0;
    check_mpi(MPI_Win_shared_query(window_, 0, &allocated, &unit, static_cast<void*>(&memory)));
    auto space = static_cast<size_t>(allocated);
    return static_cast<std::byte*>(std::align(page_bytes, bytes, memory, space));
  }

  void gather(const Tensor& tensor, const Split& columns, bool wants_all) {
    const int64_t largest = largest_share_bytes(tensor, columns);
    for (int64_t offset = 0; offset < largest; offset += slot_bytes_) {
      const auto piece_of = [&](int owner) {
        return Piece(tensor.slice_columns(columns.share(owner)), offset, slot_bytes_);
      };
      piece_of(rank()).share_through(next_slot());
      publish();
      for_each_arrival([&](int peer) {
        if (wants_all) piece_of(peer).copy_from(slot_of(peer));
      });
    }
  }

  std::byte* slot(int owner, uint32_t round) const {
    return slots_ + (((2 * owner) + (round % 2)) * slot_bytes_);
  }
  std::byte* next_slot() const { return slot(rank(), round_ + 1); }
  const std::byte* slot_of(int peer) const { return slot(peer, round_); }

  void publish() {
    ++round_;
    counters_[rank()].advance();
  }

  // Each rank starts with its successor, so they do not all pull on the same cache lines.
  template <class Read>
  void for_each_arrival(Read read) {
    for (int step = 1; step < size(); ++step) {
      const int peer = (rank() + step) % size();
      wait_for(peer);
      read(peer);
    }
  }

  void wait_for(int peer) {
    const WaitPolicy& policy = group().policy();
    std::chrono::milliseconds left = policy.timeout;
    while (!counters_[peer].wait_for(round_, policy.style, std::min(left, wait_slice))) {
      left -= wait_slice;
      if (left <= 0ms) group().time_out(peer);
    }
  }

  int64_t slot_bytes_;
  MPI_Win window_ = MPI_WIN_NULL;
  WaitableCounter* counters_ = nullptr;
  std::byte* slots_ = nullptr;
  // The last round that this rank published.
  uint32_t round_ = 0;
};

}  // namespace

std::unique_ptr<Collectives> window_collectives(MpiGroup& group) {
  return std::make_unique<WindowCollectives>(group);
}

}  // namespace shardlm
