// The kernels that look up, copy and add rows.
#include <algorithm>
#include <cstring>

#include "device/cpu/grid-inl.h"
#include "device/cpu/kernel_context.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Sums down the rows are shared out by columns, this many at a time.
constexpr int64_t columns_per_task = 256;

void run_on_cpu(const Embed& kernel, KernelContext& context) {
  const FormatKernels format = context.format_of(kernel.table);
  const auto look_up = [&](int64_t token) {
    auto* target = kernel.output.row<float>(token);
    if (!kernel.accumulate) std::fill_n(target, kernel.output.columns, 0.0F);
    const int64_t row = kernel.ids.row<int32_t>(0)[token] - kernel.first_id;
    if (Range{0, kernel.table.shape.outputs}.contains(row))
      format.add_row(kernel.table, row, target);
  };
  context.for_each_row(kernel.output, look_up, tokens_per_task);
}

void run_on_cpu(const SelectRows& kernel, KernelContext& context) {
  const auto select = [&](int64_t row) {
    std::memcpy(kernel.output.row(row), kernel.input.row(kernel.indices.row<int32_t>(0)[row]),
                kernel.output.row_bytes());
  };
  context.for_each_row(kernel.output, select, tokens_per_task);
}

void run_on_cpu(const GatherRows& kernel, KernelContext& context) {
  context.for_each_row(kernel.output, [&](int64_t row) {
    const Row source(kernel.table, kernel.indices.row<int32_t>(0)[row]);
    Row(kernel.output, row).take(source, kernel.output.columns, kernel.accumulate);
  });
}

void run_on_cpu(const ScatterRows& kernel, KernelContext& context) {
  context.team().for_ranges(kernel.input.columns, columns_per_task, [&](Range columns) {
    for (int64_t row = 0; row < kernel.input.rows; ++row) {
      const int32_t index = kernel.indices.row<int32_t>(0)[row];
      const Row terms(kernel.input, row, columns.begin);
      if (kernel.table.dtype == DType::f64) {
        add_terms_to(kernel.table.row<double>(index) + columns.begin, terms, columns.size());
      } else {
        Row(kernel.table, index, columns.begin).take(terms, columns.size(), true);
      }
    }
  });
}

void run_on_cpu(const Convert& kernel, KernelContext& context) {
  context.for_each_piece(kernel.output, [&](int64_t row, Range columns) {
    if (kernel.output.dtype == DType::f64) {
      take_sums(kernel.output.row<double>(row) + columns.begin,
                kernel.input.row<double>(row) + columns.begin, columns.size(), kernel.accumulate);
      return;
    }
    Row(kernel.output, row, columns.begin)
        .take(Row(kernel.input, row, columns.begin), columns.size(), kernel.accumulate,
              kernel.scale);
  });
}

void run_on_cpu(const CopyBytes& kernel, KernelContext& context) {
  context.team().for_each(std::ssize(kernel.sources), [&](int64_t index) {
    std::ranges::copy(kernel.sources[index], kernel.targets[index].begin());
  });
}

void run_on_cpu(const Clear& kernel, KernelContext& context) {
  context.for_each_piece(kernel.output, [&](int64_t row, Range columns) {
    const Tensor piece = kernel.output.slice_columns(columns);
    std::memset(piece.row(row), 0, piece.row_bytes());
  });
}

// NormalizeGradient's partial sums are on the grid already.
void sum_columns_on_grid(const ColumnSums& kernel, Range columns) {
  double* sums = kernel.output.row<double>(0) + columns.begin;
  if (!kernel.accumulate) std::fill_n(sums, columns.size(), 0.0);
  for (int64_t row = 0; row < kernel.input.rows; ++row) {
    if (kernel.input.dtype == DType::f64) {
      take_sums(sums, kernel.input.row<double>(row) + columns.begin, columns.size(), true);
    } else {
      add_terms_to(sums, Row(kernel.input, row, columns.begin), columns.size());
    }
  }
}

void run_on_cpu(const ColumnSums& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  context.team().for_ranges(kernel.output.columns, columns_per_task, [&](Range columns) {
    if (kernel.output.dtype == DType::f64) return sum_columns_on_grid(kernel, columns);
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
