// Launches the training kernels that sum along rows or down columns.
#include <bit>

#include "device/cuda/kernels/cross_entropy.h"
#include "device/cuda/kernels/normalize.h"
#include "device/cuda/kernels/sums.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {
namespace {

// A power of two that leaves each thread about `own_columns`.
int threads_for(int64_t columns, int64_t own_columns, int most) {
  const auto wanted = static_cast<uint64_t>(divide_up(columns, own_columns));
  return static_cast<int>(std::clamp<uint64_t>(std::bit_ceil(wanted), warp_lanes, most));
}

void launch_column_sums(Stream& stream, const ColumnSums& sums) {
  with_element(sums.input.dtype, [&]<class Element>(Element) {
    using Kernel = ColumnSumsKernel<Element>;
    launch(stream,
           {.x = divide_up(sums.output.columns, warp_lanes),
            .y = sums.output.rows,
            .threads = Kernel::max_threads,
            .shared_bytes = Kernel::shared_bytes},
           Kernel{sums});
  });
}

// Many rows are first summed in parts, to fill the GPU.
int64_t parts_of(int64_t rows) {
  return std::min<int64_t>(divide_up(rows, 64), 64);
}

int64_t sums_bytes(int64_t rows, int64_t columns) {
  return round_up(rows * columns * size_of(DType::f32), 256);
}

// `scratch` has room for the parts' sums.
void sum_columns(Stream& stream, ColumnSums sums, std::byte* scratch) {
  const int64_t count = parts_of(sums.input.rows);
  if (count > 1) {
    const Tensor parts = Tensor::dense(scratch, DType::f32, count, sums.output.columns);
    launch_column_sums(stream, {sums.input, false, parts});
    sums.input = parts;
  }
  launch_column_sums(stream, sums);
}

NormGroups groups_of(const Tensor& input, const Norm& norm) {
  const int64_t width = norm.weight.columns;
  return {input, norm, static_cast<int>(input.columns / width),
          Team{threads_for(width, 8, NormGroups::max_threads)}};
}

// Calls `visit` with the Packings of the input and of the narrow tensors.
template <class Visit>
void with_norm_packings(const NormGroups& groups, std::initializer_list<Tensor> others,
                        Visit visit) {
  const Norm& norm = groups.norm;
  const bool is_packed =
      hold_packs(4, others) && hold_packs(4, {groups.input, norm.weight, norm.bias});
  with_packing<4>(norm.weight.dtype, is_packed, [&]<class Narrow>(Narrow narrow) {
    if (groups.input.dtype == DType::f32) {
      visit(Packing<float, Narrow::width>{}, narrow);
    } else {
      visit(narrow, narrow);
    }
  });
}

Grid team_grid(int64_t blocks, int threads) {
  return {.x = blocks, .threads = threads, .shared_bytes = Team::shared_bytes};
}

}  // namespace

void enqueue(Workspace& workspace, const ColumnSums& kernel) {
  if (kernel.output.empty()) return;
  sum_columns(workspace.stream(), kernel,
              workspace.scratch(sums_bytes(parts_of(kernel.input.rows), kernel.output.columns)));
}

void enqueue(Workspace& workspace, const Normalize& kernel) {
  if (kernel.output.empty()) return;
  const NormGroups groups = groups_of(kernel.input, kernel.norm);
  const int64_t blocks = divide_up(groups.count(), groups.block_teams());
  with_norm_packings(groups, {kernel.output}, [&]<class Input, class Narrow>(Input, Narrow) {
    launch(workspace.stream(), team_grid(blocks, NormGroups::max_threads),
           NormalizeKernel<Input, Narrow>{groups, kernel.output});
  });
}

void enqueue(Workspace& workspace, const NormalizeGradient& kernel) {
  if (kernel.input.empty()) return;
  Stream& stream = workspace.stream();
  const NormGroups groups = groups_of(kernel.input, kernel.norm);
  const int64_t blocks =
      std::min<int64_t>(divide_up(groups.count(), groups.block_teams()),
                        NormGroups::min_resident_blocks * stream.traits().multiprocessors);
  const int64_t teams = blocks * groups.block_teams();

  // The teams' sums for the weight and for the bias, then room to sum those.
  const int64_t rows = std::min(teams, groups.count());
  const int64_t width = kernel.norm.weight.columns;
  const int64_t bytes = sums_bytes(rows, width);
  std::byte* scratch = workspace.scratch((2 * bytes) + sums_bytes(parts_of(rows), width));
  const auto sums_for = [&](const Tensor& gradient, std::byte* memory) {
    const Tensor sums = Tensor::dense(memory, DType::f32, rows, width);
    return ColumnSums{gradient.empty() ? Tensor{} : sums, kernel.accumulate_weights, gradient};
  };
  const ColumnSums weight = sums_for(kernel.weight_gradient, scratch);
  const ColumnSums bias = sums_for(kernel.bias_gradient, scratch + bytes);

  with_norm_packings(groups, {kernel.output_gradient, kernel.input_gradient},
                     [&]<class Input, class Narrow>(Input, Narrow) {
                       launch(stream, team_grid(blocks, NormGroups::max_threads),
                              NormalizeGradientKernel<Input, Narrow>{
                                  groups, kernel.output_gradient, kernel.input_gradient,
                                  kernel.accumulate_input, teams, weight.input, bias.input});
                     });
  for (const ColumnSums& sums : {weight, bias}) {
    if (!sums.output.empty()) sum_columns(stream, sums, scratch + (2 * bytes));
  }
}

void enqueue(Workspace& workspace, const CrossEntropy& kernel) {
  const Tensor& logits = kernel.logits;
  if (logits.empty()) return;
  const bool is_packed = hold_packs(8, {logits, kernel.gradient});
  with_packing<8>(kernel.gradient.dtype, is_packed, [&]<class Narrow>(Narrow) {
    using Kernel = CrossEntropyKernel<Narrow>;
    launch(workspace.stream(),
           team_grid(logits.rows, threads_for(logits.columns, 32, Kernel::max_threads)),
           Kernel{kernel});
  });
}

void enqueue(Workspace& workspace, const SumSquares& kernel) {
  Stream& stream = workspace.stream();
  SumSquares job = kernel;
  if (job.input.empty()) job.input = {};
  const auto launch_as = [&]<class Kernel>(Kernel /*type*/) {
    const int most = std::min(2 * stream.traits().multiprocessors, int{Kernel::max_blocks});
    const auto blocks = static_cast<int>(
        std::clamp<int64_t>(divide_up(job.input.columns, 8 * Kernel::max_threads), 1, most));
    auto* parts = reinterpret_cast<float*>(workspace.scratch(sums_bytes(1, blocks)));
    launch(stream, team_grid(blocks, Kernel::max_threads),
           Kernel{job, blocks, parts, workspace.counters()});
  };
  if (hold_packs(4, {job.input})) {
    launch_as(SumSquaresKernel<4>{});
  } else {
    launch_as(SumSquaresKernel<1>{});
  }
}

}  // namespace shardlm::gpu
