// The kernels that look up, copy and add rows.
#include "device/cuda/launchers.h"
#include "device/cuda/packs.h"
#include "device/cuda/rows/column_sums.h"

namespace shardlm::gpu {

struct EmbedKernel : Elementwise {
  Embed embed;
  Tensor table;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [token, column] = place(embed.output.columns);
    if (column >= embed.output.columns) {
      return;
    }
    const int64_t row = row_of<int32_t>(embed.ids, 0)[token] - embed.first_id;
    const float value = 0 <= row && row < table.rows ? load(table, row, column) : 0.0F;
    float& target = row_of<float>(embed.output, token)[column];
    target = embed.accumulate ? target + value : value;
  }
};

template <class Element>
struct SelectRowsKernel : Elementwise {
  SelectRows select;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, column] = place(select.output.columns);
    if (column < select.output.columns) {
      const int source = row_of<int32_t>(select.indices, 0)[row];
      row_of<Element>(select.output, row)[column] = row_of<Element>(select.input, source)[column];
    }
  }
};

struct ConvertKernel : Elementwise {
  Tensor source;
  Tensor target;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, column] = place(source.columns);
    if (column >= source.columns) return;
    const float value = load(source, row, column);
    if (target.dtype == DType::f16) {
      row_of<uint16_t>(target, row)[column] = narrow_to_f16(value);
    } else {
      store(target, row, column, value);
    }
  }
};

// A GatherRows between any two dtypes, times a scale. With no indices, each row comes from its own.
template <class Source, class Target>
struct CopyRows {
  static constexpr int width = Source::width;

  GatherRows copy;
  float scale;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    const int64_t from = copy.indices.data == nullptr ? row : row_of<int32_t>(copy.indices, 0)[row];
    Pack<width> values = Source::read(copy.table, from, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      values[index] *= scale;
    }
    Target::merge(copy.output, row, column, values, copy.accumulate);
  }
};

template <class Target>
struct WriteZeros {
  static constexpr int width = Target::width;

  Tensor output;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    Target::write(output, row, column, {});
  }
};

// The grid is input rows x groups of columns, with a warp in each block. Of the rows that share an
// index, the first adds them all in order, and the others do nothing.
struct ScatterRowsKernel {
  static constexpr int max_threads = warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int lane_columns = 16;
  static constexpr int block_columns = lane_columns * warp_lanes;

  ScatterRows scatter;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int32_t index = row_of<int32_t>(scatter.indices, 0)[block_index().x];
    // Each lane searches every 32nd row.
    int own_next = next_row_with(index, lane_index());
    int row = warp_min(own_next);
    if (row != block_index().x) return;

    float* target = row_of<float>(scatter.table, index);
    std::array<float, lane_columns> sums{};
    for_each_column([&](int slot, int column) { sums[slot] = target[column]; });
    while (row < scatter.input.rows) {
      for_each_column(
          [&](int slot, int column) { sums[slot] += load(scatter.input, row, column); });
      if (own_next == row) own_next = next_row_with(index, row + warp_lanes);
      row = warp_min(own_next);
    }
    for_each_column([&](int slot, int column) { target[column] = sums[slot]; });
  }

 private:
  static GPU_FUNCTION int warp_min(int value) {
    return static_cast<int>(~warp_max_bits(~static_cast<uint32_t>(value)));
  }

  GPU_FUNCTION int next_row_with(int32_t index, int row) const {
    while (row < scatter.input.rows && row_of<int32_t>(scatter.indices, 0)[row] != index) {
      row += warp_lanes;
    }
    return row;
  }

  template <class Visit>
  GPU_FUNCTION void for_each_column(Visit visit) const {
    GPU_UNROLL
    for (int slot = 0; slot < lane_columns; ++slot) {
      const int column = (block_index().y * block_columns) + (slot * warp_lanes) + lane_index();
      if (column < scatter.input.columns) visit(slot, column);
    }
  }
};

namespace {

void enqueue_copy(Workspace& workspace, const GatherRows& kernel, float scale) {
  const Tensor& output = kernel.output;
  const bool is_packed = hold_packs(4, {kernel.table, output});
  with_packing<4>(kernel.table.dtype, is_packed, [&]<class Source>(Source) {
    with_element(output.dtype, [&]<class Element>(Element) {
      for_each_pack(workspace.stream(), output.rows, output.columns,
                    CopyRows<Source, Packing<Element, Source::width>>{kernel, scale});
    });
  });
}

}  // namespace

void enqueue(Workspace& workspace, const Embed& kernel) {
  if (kernel.output.empty()) return;
  if (is_coded(kernel.table.shape.format)) return enqueue_coded(workspace, kernel);
  if (is_quantized(kernel.table.shape.format)) return enqueue_quantized(workspace, kernel);
  const Tensor table = stored_rows(kernel.table).slice_rows({0, kernel.table.shape.outputs});
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.output.columns),
         EmbedKernel{{}, kernel, table});
}

void enqueue(Workspace& workspace, const SelectRows& kernel) {
  if (kernel.output.empty()) return;
  with_element(kernel.output.dtype, [&]<class Element>(Element) {
    launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.output.columns),
           SelectRowsKernel<Element>{{}, kernel});
  });
}

void enqueue(Workspace& workspace, const GatherRows& kernel) {
  enqueue_copy(workspace, kernel, 1);
}

void enqueue(Workspace& workspace, const ScatterRows& kernel) {
  if (kernel.input.empty()) return;
  launch(workspace.stream(),
         {.x = kernel.input.rows,
          .y = divide_up(kernel.input.columns, ScatterRowsKernel::block_columns),
          .threads = ScatterRowsKernel::max_threads},
         ScatterRowsKernel{kernel});
}

void enqueue(Workspace& workspace, const Convert& kernel) {
  enqueue_copy(workspace, GatherRows{kernel.input, {}, kernel.accumulate, kernel.output},
               kernel.scale);
}

void enqueue(Workspace& workspace, const Clear& kernel) {
  const Tensor& output = kernel.output;
  const DType as_wide = size_of(output.dtype) == size_of(DType::f32) ? DType::f32 : DType::bf16;
  with_packing<4>(as_wide, hold_packs(4, {output}), [&]<class Target>(Target) {
    for_each_pack(workspace.stream(), output.rows, output.columns, WriteZeros<Target>{output});
  });
}

void enqueue(Workspace& workspace, const ColumnSums& kernel) {
  if (kernel.output.empty()) return;
  sum_columns(workspace.stream(), kernel,
              workspace.scratch(sums_bytes(parts_of(kernel.input.rows), kernel.output.columns)));
}

void enqueue_conversion(Workspace& workspace, const Tensor& source, const Tensor& target) {
  launch(workspace.stream(), Elementwise::grid(source.rows, source.columns),
         ConvertKernel{{}, source, target});
}

}  // namespace shardlm::gpu
