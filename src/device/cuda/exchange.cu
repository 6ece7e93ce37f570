// Moves the ranks' shares of a tensor to and from the dense buffer that NCCL works on.
#include "device/cuda/exchange.h"

#include "device/cuda/common.h"

namespace shardlm::gpu {

// One kernel moves several shares, whose bounds travel in its arguments. The grid's y axis runs
// over them. Unit is an integer as wide as the tensor's elements.
template <class Unit>
struct MoveSharesKernel : Elementwise {
  static constexpr int max_shares = 16;

  Tensor tensor;
  std::array<int, max_shares + 1> bounds;
  // For each share a slot of [tensor rows, widest share].
  Tensor slots;
  int64_t slot_elements;
  bool packs;
  // Packing subtracts the time from it and unpacking adds it. May be null.
  int64_t* spent_ns;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int share = block_index().y;
    const auto [row, column] = place(slots.columns);
    if (spent_ns != nullptr && share == 0 && row == 0 && column == 0) {
      *spent_ns += packs ? -clock_ns() : clock_ns();
    }
    if (column >= bounds[share + 1] - bounds[share]) return;
    Unit& in_tensor = row_of<Unit>(tensor, row)[bounds[share] + column];
    Unit& in_slot = row_of<Unit>(slots, row)[(share * slot_elements) + column];
    if (packs) {
      in_slot = in_tensor;
    } else {
      in_tensor = in_slot;
    }
  }
};

// Adds the time to a total, or subtracts it.
struct ClockKernel {
  static constexpr int max_threads = warp_lanes;
  static constexpr int min_resident_blocks = 1;

  int64_t* spent_ns;
  int sign;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    if (thread_index() == 0) *spent_ns += sign * clock_ns();
  }
};

namespace {

template <class Unit>
void gather_units(Workspace& workspace, const Tensor& tensor, const Split& columns, int rank,
                  int64_t* spent_ns, const DenseCollective& collective) {
  using Kernel = MoveSharesKernel<Unit>;
  int64_t widest = 0;
  for (int part = 0; part < columns.parts(); ++part) {
    widest = std::max(widest, columns.share(part).size());
  }
  const int64_t slot_bytes = round_up(tensor.rows * widest * int64_t{sizeof(Unit)}, 16);
  std::byte* buffer = workspace.scratch(columns.parts() * slot_bytes);

  const auto move = [&](int first, int count, bool packs, int64_t* clock) {
    const Tensor slots =
        Tensor::dense(buffer + (first * slot_bytes), tensor.dtype, tensor.rows, widest);
    Kernel kernel{{}, tensor, {}, slots, slot_bytes / int64_t{sizeof(Unit)}, packs, clock};
    kernel.bounds[0] = static_cast<int>(columns.share(first).begin);
    for (int share = 0; share < count; ++share) {
      kernel.bounds[share + 1] = static_cast<int>(columns.share(first + share).end);
    }
    Grid grid = Kernel::grid(tensor.rows, widest);
    grid.y = count;
    launch(workspace.stream(), grid, kernel);
  };

  move(rank, 1, true, spent_ns);
  collective(buffer, slot_bytes);
  for (int first = 0; first < columns.parts(); first += Kernel::max_shares) {
    const int count = std::min(columns.parts() - first, int{Kernel::max_shares});
    move(first, count, false, first == 0 ? spent_ns : nullptr);
  }
}

}  // namespace

void gather_columns(Workspace& workspace, const Tensor& tensor, const Split& columns, int rank,
                    int64_t* spent_ns, const DenseCollective& all_gather) {
  if (tensor.empty()) return;
  if (size_of(tensor.dtype) == 2) {
    gather_units<uint16_t>(workspace, tensor, columns, rank, spent_ns, all_gather);
  } else {
    gather_units<uint32_t>(workspace, tensor, columns, rank, spent_ns, all_gather);
  }
}

void run_timed(Workspace& workspace, int64_t* spent_ns, const std::function<void()>& collective) {
  launch(workspace.stream(), {.threads = ClockKernel::max_threads}, ClockKernel{spent_ns, -1});
  collective();
  launch(workspace.stream(), {.threads = ClockKernel::max_threads}, ClockKernel{spent_ns, 1});
}

// With one share, the only slot is the whole tensor.
void reduce_whole(Workspace& workspace, const Tensor& tensor, int64_t* spent_ns,
                  const DenseCollective& all_reduce) {
  gather_columns(workspace, tensor, Split::even(tensor.columns, 1), 0, spent_ns, all_reduce);
}

}  // namespace shardlm::gpu
