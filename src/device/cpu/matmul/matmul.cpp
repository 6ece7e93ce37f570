// Matmul. A block of the left factor stays in the cache while panels of the right pass it, each
// packed just before its use. Meanwhile the tiles fetch what comes next from memory.
#include <algorithm>
#include <array>

#include "base/error.h"
#include "device/cpu/kernel_context.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/matmul/matmul.cpp"
#include <hwy/foreach_target.h>

#include "device/cpu/matmul/grid_region-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Where the depth takes several blocks, their sums wait in scratch memory.
constexpr int64_t max_waiting_columns = 12 * panel_columns;

// One thread's part of the output.
template <class Packed>
class Region {
 public:
  static constexpr int64_t max_depth = max_block_units * per_lane<Packed>;

  struct Scratch {
    PackingSpace<Packed, max_block_rows, max_depth> left;
    PackingSpace<Packed, panel_columns, max_depth> right;
    alignas(line_bytes) float sums[(max_block_rows * max_waiting_columns) +
                                   (tile_rows * panel_columns)];
  };

  Region(const Matmul& kernel, Range rows, Range columns, Scratch& scratch)
      : kernel_(kernel),
        scratch_(scratch),
        rows_(rows, row_granule, max_block_rows),
        depth_({0, kernel.left.columns()}, strip_rows * per_lane<Packed>, max_depth),
        columns_(columns, panel_columns, depth_.parts > 1 ? max_waiting_columns : columns.size()) {}

  void run() {
    const int64_t count = rows_.parts * columns_.parts * depth_.parts;
    for (int64_t index = 0; index < count; ++index) {
      multiply_block(block_at(index), index + 1 < count ? block_at(index + 1) : Block{});
    }
  }

 private:
  struct Block {
    Range rows;
    Range columns;
    Range depth;

    Range panel(int64_t index) const { return block_of(columns, panel_columns, index); }
  };

  Block block_at(int64_t index) const {
    return {rows_[index / depth_.parts / columns_.parts],
            columns_[index / depth_.parts % columns_.parts], depth_[index % depth_.parts]};
  }

  Factor right_panel(const Block& block, int64_t index) const {
    return slice_of(kernel_.right, block.panel(index), block.depth);
  }

  Side<Packed> operands_of(const Block& block) {
    const Factor left = slice_of(kernel_.left, block.rows, block.depth);
    const Tensor& tensor = left.tensor;
    const bool is_usable = !left.transposed && size_of(tensor.dtype) == sizeof(Packed) &&
                           tensor.columns % per_lane<Packed> == 0;
    // Rows far apart may crowd into a few sets of the cache, which matters if they are read again.
    const bool is_worth_copying =
        tensor.stride > 3 * max_depth && block.columns.size() > panel_columns;
    if (is_usable && !is_worth_copying) return {tensor.row<Packed>(0), tensor.stride};
    return scratch_.left.operands(left);
  }

  void multiply_block(const Block& block, const Block& next) {
    const Side<Packed> operands = operands_of(block);
    const int64_t tiles = divide_up(block.rows.size(), tile_rows);
    const int64_t panels = divide_up(block.columns.size(), panel_columns);
    const auto by_tile = [](const Tensor& tensor) { return Prefetcher(tensor, tile_rows, 1); };
    const auto spread = [&](const Factor& factor, int64_t passes) {
      return Prefetcher(factor.tensor, factor.tensor.rows, tiles * passes);
    };
    std::array<Prefetcher, 5> prefetchers;
    auto& [outputs, addends, waiting_sums, next_right, next_left] = prefetchers;

    const bool is_last = block.depth.end == depth_.whole.end;
    const bool waits = depth_.parts > 1;
    for (int64_t panel = 0; panel < panels; ++panel) {
      float* sums = scratch_.sums + (waits ? panel * block.rows.size() * panel_columns : 0);
      const Epilogue epilogue = epilogue_of(block.rows, block.panel(panel));
      if (is_last) outputs = by_tile(epilogue.output);
      if (is_last && epilogue.addend.data != epilogue.output.data)
        addends = by_tile(epilogue.addend);
      // A tile starts with its sums, so they are fetched a tile ahead.
      if (waits) {
        waiting_sums = by_tile(Tensor::dense(sums + (tile_rows * panel_columns), DType::f32,
                                             block.rows.size(), panel_columns));
      }
      next_right =
          spread(panel + 1 < panels ? right_panel(block, panel + 1) : right_panel(next, 0), 1);
      // Any sooner, and it would push this block out of the cache.
      if (panel == std::max<int64_t>(0, panels - 3)) {
        next_left = spread(slice_of(kernel_.left, next.rows, next.depth), panels - panel);
      }
      const Side<Packed> strips = scratch_.right.strips(right_panel(block, panel));
      PanelPass<Packed>{product_of(operands, strips, {0, block.depth.size()}, sums, panel_columns,
                                   block.depth.begin > 0),
                        is_last, epilogue, prefetchers}
          .run();
    }
  }

  Epilogue epilogue_of(Range rows, Range columns) const {
    Epilogue epilogue{.scale = kernel_.scale,
                      .output = kernel_.output.slice_rows(rows).slice_columns(columns)};
    if (!kernel_.bias.empty()) epilogue.bias = kernel_.bias.slice_columns(columns);
    if (!kernel_.addend.empty())
      epilogue.addend = kernel_.addend.slice_rows(rows).slice_columns(columns);
    return epilogue;
  }

  const Matmul& kernel_;
  Scratch& scratch_;
  Cut rows_;
  Cut depth_;
  Cut columns_;
};

struct Grid {
  int64_t row_parts = 1;
  int64_t column_parts = 1;
};

// Each region packs its own factors, so few square ones pack least. More of them make up for a
// core that is held back, and are used as long as they stay large.
Grid grid_for(const Tensor& output, int64_t threads) {
  Grid grid;
  while (threads > 1) {
    const int64_t rows = output.rows / grid.row_parts;
    const int64_t columns = output.columns / grid.column_parts;
    const int64_t regions = grid.row_parts * grid.column_parts;
    const bool is_even = regions % threads == 0 || regions >= 4 * threads;
    const bool is_small = rows * columns <= 512 * 512;
    if (regions >= 8 * threads || (is_even && is_small)) break;
    if (columns >= 2 * panel_columns && 2 * columns >= rows) {
      ++grid.column_parts;
    } else if (rows >= 2 * row_granule) {
      ++grid.row_parts;
    } else {
      break;
    }
  }
  return grid;
}

template <class Part, class Arguments>
void multiply_as(const Arguments& kernel, KernelContext& context) {
  using Scratch = Part::Scratch;
  const Tensor& output = kernel.output;
  const Grid grid = grid_for(output, context.team().size());
  context.for_each_with<Scratch>(grid.row_parts * grid.column_parts, [&](int64_t task,
                                                                         Scratch& scratch) {
    const Range rows = part_of(output.rows, tile_rows, grid.row_parts, task / grid.column_parts);
    const Range columns =
        part_of(output.columns, panel_columns, grid.column_parts, task % grid.column_parts);
    Part(kernel, rows, columns, scratch).run();
  });
}

}  // namespace

void pack(const Factor& factor, bool by_depth, const UnitTarget& target) {
  if (factor.tensor.dtype == DType::f32) {
    pack_from<float, float>(factor, by_depth, target);
  } else {
    pack_from<Operand<Bf16>, Bf16>(factor, by_depth, target);
  }
}

void run_on_cpu(const Matmul& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  invariant(kernel.left.rows() == kernel.output.rows &&
                kernel.right.rows() == kernel.output.columns && kernel.left.columns() >= 1 &&
                kernel.left.columns() == kernel.right.columns() &&
                kernel.left.tensor.dtype == kernel.right.tensor.dtype,
            "a product's factors fit each other and its output");
  if (kernel.left.tensor.dtype == DType::f32) {
    multiply_as<Region<float>>(kernel, context);
  } else {
    multiply_as<Region<Operand<Bf16>>>(kernel, context);
  }
}

void run_on_cpu(const GridMatmul& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  invariant(kernel.left.columns == kernel.output.rows &&
                kernel.right.columns == kernel.output.columns && kernel.bounds.size() > 1 &&
                kernel.bounds.back() - kernel.bounds.front() == kernel.left.rows,
            "a product's factors fit its segments and its output");
  if (kernel.left.dtype == DType::f32) {
    multiply_as<GridRegion<float>>(kernel, context);
  } else {
    multiply_as<GridRegion<Operand<Bf16>>>(kernel, context);
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
