// Matmul's inner loops: rows of operands times one packed panel, through to the output.
#include <algorithm>
#include <span>

#include "device/cpu/kernel_context.h"
#include "device/cpu/matmul/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr int64_t panel_columns = panel_rows;
constexpr int tile_strips = tile_vectors / tile_rows / strip_vectors;
// Whole tiles, and whole squares to transpose.
constexpr int64_t row_granule = 48;
constexpr int64_t max_block_rows = 11 * row_granule;
constexpr int64_t max_block_units = 512;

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

// Walks through the cache lines of a tensor, a share at a time. A product fetches them while it
// computes, for the work that comes after it.
class Prefetcher {
 public:
  Prefetcher() = default;

  // A share is the lines of `rows` rows, divided by `turns`.
  Prefetcher(const Tensor& tensor, int64_t rows, int64_t turns)
      : row_(tensor.data), stride_(tensor.stride_bytes()) {
    if (tensor.empty()) return;
    const bool is_aligned = (reinterpret_cast<uintptr_t>(row_) | stride_) % line_bytes == 0;
    const int64_t lines_per_row = divide_up(tensor.row_bytes(), line_bytes) + (is_aligned ? 0 : 1);
    last_byte_ = tensor.row_bytes() - 1;
    end_ = lines_per_row * line_bytes;
    left_ = lines_per_row * tensor.rows;
    share_ = divide_up(lines_per_row * rows, turns);
  }

  // How often to call next() in this turn.
  int64_t take_share() {
    const int64_t count = std::min(left_, share_);
    left_ -= count;
    return count;
  }

  const std::byte* next() {
    if (offset_ == end_) {
      offset_ = 0;
      row_ += stride_;
    }
    const std::byte* line = row_ + std::min(offset_, last_byte_);
    offset_ += line_bytes;
    return line;
  }

 private:
  const std::byte* row_ = nullptr;
  int64_t stride_ = 0;
  int64_t last_byte_ = 0;
  int64_t offset_ = 0;
  int64_t end_ = 0;
  int64_t left_ = 0;
  int64_t share_ = 0;
};

// Matmul's last steps, for some rows of one panel.
struct Epilogue {
  float scale = 1;
  Tensor bias;
  Tensor addend;
  Tensor output;
};

template <class Output>
HWY_NOINLINE void finish_rows(const Epilogue& epilogue, const float* sums, Range rows) {
  const int64_t columns = epilogue.output.columns;
  const Row bias(epilogue.bias, 0);
  for (int64_t row = rows.begin; row < rows.end; ++row, sums += panel_columns) {
    auto* output = epilogue.output.row<Output>(row);
    const Output* addend = epilogue.addend.empty() ? nullptr : epilogue.addend.row<Output>(row);
    for (int64_t index = 0; index < columns; index += lanes) {
      const int64_t left = columns - index;
      Vector value = hn::Mul(load(sums + index), splat(epilogue.scale));
      if (!epilogue.bias.empty()) value = hn::Add(value, bias.get(index, left));
      if (addend != nullptr) value = hn::Add(value, load(addend + index, left));
      store(value, output + index, left);
    }
  }
}

// The same steps for a whole tile, straight from its registers. `bias` is widened, or null.
template <class Output, int Vectors>
HWY_INLINE void finish_tile(const Epilogue& epilogue, const float* bias,
                            Vector (&sums)[tile_rows][Vectors], int64_t row, int64_t column) {
  const auto add = [](Vector& sum, const auto* term) HWY_ATTR { sum = hn::Add(sum, load(term)); };
  Output* output = epilogue.output.row<Output>(row) + column;
  if (epilogue.scale != 1) {
    const Vector scale = splat(epilogue.scale);
    for_each_sum(sums, output, 0,
                 [&](Vector& sum, Output*) HWY_ATTR { sum = hn::Mul(sum, scale); });
  }
  if (bias != nullptr) for_each_sum(sums, bias + column, 0, add);
  if (!epilogue.addend.empty()) {
    for_each_sum(sums, epilogue.addend.row<Output>(row) + column, epilogue.addend.stride, add);
  }
  store_sums(sums, output, epilogue.output.stride);
}

inline void prefetch(std::span<Prefetcher> prefetchers) {
  for (Prefetcher& prefetcher : prefetchers) {
    for (int64_t count = prefetcher.take_share(); count > 0; --count) {
      fetch_line(prefetcher.next());
    }
  }
}

// Fetches a line after each few terms. All at once, they would hold up the tile's own loads.
template <class Packed, int Vectors>
HWY_INLINE void add_terms_prefetching(const Product<Packed>& tile,
                                      std::span<Prefetcher> prefetchers,
                                      Vector (&sums)[tile_rows][Vectors]) {
  constexpr int64_t pace = 3 * per_lane<Packed>;
  int64_t column = 0;
  for (Prefetcher& prefetcher : prefetchers) {
    for (int64_t count = prefetcher.take_share(); count > 0; --count) {
      fetch_line(prefetcher.next());
      for (const int64_t end = std::min(tile.depth, column + pace); column < end;
           column += per_lane<Packed>) {
        add_terms<0>(tile, column, sums);
      }
    }
  }
  for (; column < tile.depth; column += per_lane<Packed>) {
    add_terms<0>(tile, column, sums);
  }
}

// One pass of some rows over a panel. Each tile of rows does a share of each prefetcher.
template <class Packed>
struct PanelPass {
  // Its sums are rows of a panel. They are read only to accumulate, and are the result unless
  // `is_last`.
  Product<Packed> product;
  bool is_last = false;
  Epilogue epilogue;
  std::span<Prefetcher> prefetchers;

  void run() const {
    const Tensor& output = epilogue.output;
    const int64_t whole_rows =
        output.columns == panel_columns ? output.rows / tile_rows * tile_rows : 0;
    if (whole_rows > 0) run_whole_tiles(whole_rows);
    for (int64_t row = whole_rows; row < output.rows; row += tile_rows) {
      const Range rows{row, std::min(output.rows, row + tile_rows)};
      Product<Packed> tile = product.from(row, 0);
      // Sums that need not wait can all use the same few lines.
      if (is_last && !product.accumulate) tile.sums = product.sums;
      prefetch(prefetchers);
      multiply(tile, rows.size(), divide_up(output.columns, strip_rows));
      if (!is_last) continue;
      (output.dtype == DType::f32 ? finish_rows<float> : finish_rows<Bf16>)(epilogue, tile.sums,
                                                                            rows);
    }
  }

  HWY_NOINLINE void run_whole_tiles(int64_t rows) const {
    HWY_ALIGN float widened[panel_columns];
    const float* bias = epilogue.bias.empty() ? nullptr : widened;
    if (bias != nullptr) {
      Row(Tensor::dense(widened, DType::f32, 1, panel_columns), 0)
          .take(Row(epilogue.bias, 0), panel_columns, false);
    }
    for (int64_t row = 0; row < rows; row += tile_rows) {
      for (int64_t strip = 0; strip < panel_strips; strip += tile_strips) {
        const Product<Packed> tile = product.from(row, strip);
        Vector sums[tile_rows][tile_strips * strip_vectors];
        start_sums(tile, sums);
        add_terms_prefetching(tile, strip == 0 ? prefetchers : std::span<Prefetcher>(), sums);
        if (!is_last) {
          store_sums(sums, tile.sums, panel_columns);
        } else if (epilogue.output.dtype == DType::f32) {
          finish_tile<float>(epilogue, bias, sums, row, strip * strip_rows);
        } else {
          finish_tile<Bf16>(epilogue, bias, sums, row, strip * strip_rows);
        }
      }
    }
  }
};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
