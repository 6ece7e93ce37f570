// Matmul. A block of the left factor stays in the cache while panels of the right pass it, each
// packed just before its use. Meanwhile the tiles fetch what comes next from memory.
#include <algorithm>
#include <span>

#include "base/error.h"
#include "device/cpu/training/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/training/matmul.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/training/packing-inl.h"
#include "device/cpu/training/row-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t panel_columns = max_tile_strips * strip_rows;
// Whole tiles, and whole squares to transpose.
constexpr int64_t row_granule = 48;
constexpr int64_t max_block_rows = 11 * row_granule;
constexpr int64_t max_block_units = 384;
// Where the depth takes several blocks, their sums wait in scratch memory.
constexpr int64_t max_waiting_columns = 12 * panel_columns;

// Walks through the cache lines of a tensor.
class Lines {
 public:
  explicit Lines(const Tensor& tensor = {}) : row_(tensor.data), stride_(tensor.stride_bytes()) {
    if (tensor.empty()) return;
    const auto start = reinterpret_cast<uintptr_t>(row_);
    const bool is_aligned = (start | stride_) % line_bytes == 0;
    last_byte_ = tensor.row_bytes() - 1;
    per_row_ = divide_up(tensor.row_bytes(), line_bytes) + (is_aligned ? 0 : 1);
    left_ = per_row_ * tensor.rows;
  }

  int64_t left() const { return left_; }

  const std::byte* next() {
    if (line_ == per_row_) {
      line_ = 0;
      row_ += stride_;
    }
    --left_;
    return row_ + std::min(last_byte_, line_bytes * line_++);
  }

 private:
  const std::byte* row_;
  int64_t stride_;
  int64_t last_byte_ = 0;
  int64_t per_row_ = 0;
  int64_t line_ = 0;
  int64_t left_ = 0;
};

// The lines that one tile fetches as it goes. All at once, they would hold up its own loads.
class Errands {
 public:
  static constexpr int64_t units_apart = 2;

  explicit Errands(int64_t units) : room_(units / units_apart) {}

  void take(Lines& lines, int64_t most) {
    Lines rest = lines;
    const int64_t end = std::min(room_, count_ + std::min(most, rest.left()));
    for (int64_t index = count_; index < end; ++index) {
      lines_[index] = rest.next();
    }
    count_ = end;
    lines = rest;
  }

  std::span<const std::byte* const> lines() const { return {lines_, static_cast<size_t>(count_)}; }

 private:
  int64_t room_;
  int64_t count_ = 0;
  const std::byte* lines_[max_block_units / units_apart];
};

constexpr int tile_strips = tile_vectors / tile_rows / strip_vectors;

template <class Packed>
HWY_NOINLINE void multiply_and_fetch(const Product<Packed> product,
                                     std::span<const std::byte* const> lines) {
  Vector sums[tile_rows][tile_strips * strip_vectors];
  start_sums(product, sums);
  int64_t column = 0;
  for (const std::byte* line : lines) {
    hwy::Prefetch(line);
#pragma GCC unroll 4
    for (int unit = 0; unit < Errands::units_apart; ++unit, column += per_lane<Packed>) {
      add_terms<0>(product, column, sums);
    }
  }
  for (; column < product.depth; column += per_lane<Packed>) {
    add_terms<0>(product, column, sums);
  }
  store_sums(product, sums);
}

template <class Packed>
void multiply_panel(const Product<Packed>& product, int64_t rows, int64_t strips,
                    const Errands& errands) {
  int64_t done = 0;
  if (rows == tile_rows && strips >= tile_strips) {
    multiply_and_fetch(product, errands.lines());
    done = tile_strips;
  } else {
    for (const std::byte* line : errands.lines()) {
      hwy::Prefetch(line);
    }
  }
  if (done < strips) multiply(product.from(0, done), rows, strips - done);
}

template <class Output>
void finish(const Matmul& kernel, const float* sums, Range rows, Range columns) {
  const Vector scale = splat(kernel.scale);
  const bool has_bias = !kernel.bias.empty();
  const bool has_addend = !kernel.addend.empty();
  const Row bias(kernel.bias, 0, has_bias ? columns.begin : 0);
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += panel_columns) {
    Output* output = kernel.output.row<Output>(row) + columns.begin;
    const Output* addend = has_addend ? kernel.addend.row<Output>(row) + columns.begin : nullptr;
    for (int64_t index = 0; index < columns.size(); index += lanes) {
      const int64_t left = columns.size() - index;
      Vector value = hn::Mul(load(sums + index), scale);
      if (has_bias) value = hn::Add(value, bias.get(index, left));
      if (has_addend) value = hn::Add(value, load(addend + index, left));
      store(value, output + index, left);
    }
  }
}

// A range in nearly equal parts of at most `longest`, which is a multiple of the granule.
struct Cut {
  Cut(Range range, int64_t granule_size, int64_t longest)
      : whole(range), granule(granule_size), parts(divide_up(range.size(), longest)) {}

  Range operator[](int64_t index) const {
    const Range part = part_of(whole.size(), granule, parts, index);
    return {whole.begin + part.begin, whole.begin + part.end};
  }

  Range whole;
  int64_t granule;
  int64_t parts;
};

// One thread's part of the output.
template <class Packed>
class Region {
 public:
  static constexpr int64_t max_depth = max_block_units * per_lane<Packed>;

  struct Scratch {
    PackingSpace<Packed, max_block_rows, max_depth> left;
    PackingSpace<Packed, panel_columns, max_depth> right;
    alignas(line_bytes) float sums[max_block_rows * max_waiting_columns];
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

    Range panel(int64_t first) const {
      return {first, std::min(columns.end, first + panel_columns)};
    }
  };

  Block block_at(int64_t index) const {
    return {rows_[index / depth_.parts / columns_.parts],
            columns_[index / depth_.parts % columns_.parts], depth_[index % depth_.parts]};
  }

  Factor right_panel(const Block& block, int64_t first) const {
    return slice_of(kernel_.right, block.panel(first), block.depth);
  }

  Side<Packed> operands_of(const Block& block) {
    const Factor left = slice_of(kernel_.left, block.rows, block.depth);
    const Tensor& tensor = left.tensor;
    const bool is_usable = !left.transposed && size_of(tensor.dtype) == sizeof(Packed) &&
                           tensor.columns % per_lane<Packed> == 0;
    // Rows far apart may crowd into a few sets of the cache, which matters if they are read again.
    const bool is_worth_copying =
        tensor.stride > 4 * max_depth && block.columns.size() > panel_columns;
    if (is_usable && !is_worth_copying) return {tensor.row<Packed>(0), tensor.stride};
    return scratch_.left.operands(left);
  }

  void multiply_block(const Block& block, const Block& next) {
    const Side<Packed> operands = operands_of(block);
    const int64_t tiles = divide_up(block.rows.size(), tile_rows);
    const int64_t units = divide_up(block.depth.size(), per_lane<Packed>);
    const bool is_last = block.depth.end == depth_.whole.end;
    Lines next_left(slice_of(kernel_.left, next.rows, next.depth).tensor);
    const int64_t left_share =
        divide_up(next_left.left(), tiles * divide_up(block.columns.size(), panel_columns));

    for (int64_t first = block.columns.begin; first < block.columns.end; first += panel_columns) {
      const Range panel = block.panel(first);
      const Side<Packed> strips = scratch_.right.strips(right_panel(block, first));
      Lines next_right((panel.end < block.columns.end ? right_panel(block, panel.end)
                                                      : right_panel(next, next.columns.begin))
                           .tensor);
      const int64_t right_share = divide_up(next_right.left(), tiles);
      float* panel_sums = scratch_.sums + ((first - block.columns.begin) * max_block_rows);

      for (int64_t row = 0; row < block.rows.size(); row += tile_rows) {
        const Range rows{block.rows.begin + row,
                         std::min(block.rows.end, block.rows.begin + row + tile_rows)};
        Errands errands(units);
        if (is_last) fetch_outputs(rows, panel, errands);
        errands.take(next_right, right_share);
        errands.take(next_left, left_share);

        float* sums = depth_.parts > 1 ? panel_sums + (row * panel_columns) : scratch_.sums;
        multiply_panel(
            product_of({operands.data + (row * operands.stride), operands.stride}, strips,
                       {0, block.depth.size()}, sums, panel_columns, block.depth.begin > 0),
            rows.size(), divide_up(panel.size(), strip_rows), errands);
        if (!is_last) continue;
        (kernel_.output.dtype == DType::f32 ? finish<float> : finish<Bf16>)(kernel_, sums, rows,
                                                                            panel);
      }
    }
  }

  void fetch_outputs(Range rows, Range columns, Errands& errands) const {
    Lines outputs(kernel_.output.slice_rows(rows).slice_columns(columns));
    errands.take(outputs, outputs.left());
    if (kernel_.addend.empty() || kernel_.addend.data == kernel_.output.data) return;
    Lines addends(kernel_.addend.slice_rows(rows).slice_columns(columns));
    errands.take(addends, addends.left());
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

template <class Packed>
void multiply_as(const Matmul& kernel, Workshop& workshop) {
  using Scratch = Region<Packed>::Scratch;
  const Tensor& output = kernel.output;
  const Grid grid = grid_for(output, workshop.team().size());
  workshop.for_each_with<Scratch>(grid.row_parts * grid.column_parts, [&](int64_t task,
                                                                          Scratch& scratch) {
    const Range rows = part_of(output.rows, tile_rows, grid.row_parts, task / grid.column_parts);
    const Range columns =
        part_of(output.columns, panel_columns, grid.column_parts, task % grid.column_parts);
    Region<Packed>(kernel, rows, columns, scratch).run();
  });
}

void matmul(const Matmul& kernel, Workshop& workshop) {
  if (kernel.output.empty()) return;
  invariant(kernel.left.rows() == kernel.output.rows &&
                kernel.right.rows() == kernel.output.columns && kernel.left.columns() >= 1 &&
                kernel.left.columns() == kernel.right.columns() &&
                kernel.left.tensor.dtype == kernel.right.tensor.dtype,
            "a product's factors fit each other and its output");
  if (kernel.left.tensor.dtype == DType::f32) {
    multiply_as<float>(kernel, workshop);
  } else {
    multiply_as<Operand<Bf16>>(kernel, workshop);
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void run_on_cpu(const Matmul& kernel, Workshop& workshop) {
  SHARDLM_BUILT_FOR(workshop.isa(), matmul)(kernel, workshop);
}

}  // namespace shardlm
#endif
