// The kernels that move and add up rows.
#include <algorithm>
#include <cstring>

#include "device/cpu/training/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/training/rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/training/row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Sums down the rows are shared out by columns, this many at a time.
constexpr int64_t columns_per_task = 256;

void convert_rows(const Convert& kernel, KernelContext& context) {
  context.for_each_piece(kernel.output, [&](int64_t row, Range columns) {
    Row(kernel.output, row, columns.begin)
        .take(Row(kernel.input, row, columns.begin), columns.size(), kernel.accumulate,
              kernel.scale);
  });
}

void gather_rows(const GatherRows& kernel, KernelContext& context) {
  context.for_each_row(kernel.output, [&](int64_t row) {
    const Row source(kernel.table, kernel.indices.row<int32_t>(0)[row]);
    Row(kernel.output, row).take(source, kernel.output.columns, kernel.accumulate);
  });
}

void scatter_rows(const ScatterRows& kernel, KernelContext& context) {
  context.team().for_ranges(kernel.input.columns, columns_per_task, [&](Range columns) {
    for (int64_t row = 0; row < kernel.input.rows; ++row) {
      Row(kernel.table, kernel.indices.row<int32_t>(0)[row], columns.begin)
          .take(Row(kernel.input, row, columns.begin), columns.size(), true);
    }
  });
}

void column_sums(const ColumnSums& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  context.team().for_ranges(kernel.output.columns, columns_per_task, [&](Range columns) {
    HWY_ALIGN float memory[columns_per_task];
    const Row sums(Tensor::dense(memory, DType::f32, 1, columns_per_task), 0);
    for (int64_t row = 0; row < kernel.input.rows; ++row) {
      sums.take(Row(kernel.input, row, columns.begin), columns.size(), row > 0);
    }
    Row(kernel.output, 0, columns.begin).take(sums, columns.size(), kernel.accumulate);
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void run_on_cpu(const Convert& kernel, KernelContext& context) {
  SHARDLM_BUILT_FOR(context.isa(), convert_rows)(kernel, context);
}

void run_on_cpu(const Clear& kernel, KernelContext& context) {
  context.for_each_piece(kernel.output, [&](int64_t row, Range columns) {
    const Tensor piece = kernel.output.slice_columns(columns);
    std::memset(piece.row(row), 0, piece.row_bytes());
  });
}

void run_on_cpu(const GatherRows& kernel, KernelContext& context) {
  SHARDLM_BUILT_FOR(context.isa(), gather_rows)(kernel, context);
}

void run_on_cpu(const ScatterRows& kernel, KernelContext& context) {
  SHARDLM_BUILT_FOR(context.isa(), scatter_rows)(kernel, context);
}

void run_on_cpu(const ColumnSums& kernel, KernelContext& context) {
  SHARDLM_BUILT_FOR(context.isa(), column_sums)(kernel, context);
}

}  // namespace shardlm
#endif
