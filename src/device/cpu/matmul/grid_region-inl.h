// One thread's part of a GridMatmul. As many segments as fit are packed side by side, and a tile of
// the output stays in the cache while they pass.
#include <array>
#include <utility>

#include "base/error.h"
#include "device/cpu/grid-inl.h"
#include "device/cpu/matmul/matmul_panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

template <class Packed>
class GridRegion {
 public:
  static constexpr int64_t max_depth = max_block_units * per_lane<Packed>;
  static_assert(max_depth >= max_segment_rows);

  struct Scratch {
    PackingSpace<Packed, max_block_rows, max_depth> left;
    PackingSpace<Packed, panel_columns, max_depth> right;
    alignas(line_bytes) float sums[tile_rows][panel_columns];
  };

  GridRegion(const GridMatmul& kernel, Range rows, Range columns, Scratch& scratch)
      : kernel_(kernel),
        scratch_(scratch),
        rows_(rows, row_granule, max_block_rows),
        columns_(columns) {}

  void run() {
    for (int64_t part = 0; part < rows_.parts; ++part) {
      for (size_t first = 0; first + 1 < kernel_.bounds.size(); first += segments_.size()) {
        choose_segments(first);
        multiply_block(rows_[part], kernel_.accumulate || first > 0);
      }
    }
  }

 private:
  static constexpr int64_t depth_granule = strip_rows * per_lane<Packed>;

  struct Segment {
    // In the factors, and once packed.
    Range rows;
    Range depth;
  };

  void choose_segments(size_t first) {
    const std::span bounds = kernel_.bounds;
    size_t count = 0;
    depth_ = 0;
    for (size_t index = first; index + 1 < bounds.size(); ++index) {
      const Range rows{bounds[index] - bounds[0], bounds[index + 1] - bounds[0]};
      if (depth_ + rows.size() > max_depth) break;
      room_.at(count++) = {rows, {depth_, depth_ + rows.size()}};
      depth_ += round_up(rows.size(), depth_granule);
    }
    invariant(count > 0, "a segment is within its limit");
    segments_ = std::span(room_).first(count);
  }

  void multiply_block(Range rows, bool adds) {
    for (const Segment& segment : segments_) {
      operands_ = scratch_.left.operands(slice_of({kernel_.left, true}, rows, segment.rows),
                                         segment.depth.begin, depth_);
    }
    const Tensor right =
        kernel_.right.slice_rows({segments_.front().rows.begin, segments_.back().rows.end});
    for (int64_t panel = 0; panel < divide_up(columns_.size(), panel_columns); ++panel) {
      const Range columns = block_of(columns_, panel_columns, panel);
      for (const Segment& segment : segments_) {
        strips_ = scratch_.right.strips(slice_of({kernel_.right, true}, columns, segment.rows),
                                        segment.depth.begin, depth_);
      }
      const Tensor output = kernel_.output.slice_rows(rows).slice_columns(columns);
      const Tensor later =
          output.slice_rows({std::min<int64_t>(tile_rows, output.rows), output.rows});
      std::array prefetchers{
          Prefetcher(later, tile_rows, 1),
          Prefetcher(right.slice_columns(block_of(columns_, panel_columns, panel + 1)), right.rows,
                     divide_up(rows.size(), tile_rows))};
      for (int64_t row = 0; row < rows.size(); row += tile_rows) {
        const Tensor tile = output.slice_rows({row, std::min(rows.size(), row + tile_rows)});
        if (tile.rows == tile_rows && tile.columns == panel_columns) {
          multiply_tile(row, tile, adds, prefetchers);
        } else {
          prefetch(prefetchers);
          multiply_edge(row, tile, adds);
        }
      }
    }
  }

  Product<Packed> product_at(int64_t row, const Segment& segment) const {
    return product_of(operands_.from_row(row), strips_, segment.depth, scratch_.sums[0],
                      panel_columns, false);
  }

  HWY_NOINLINE void multiply_tile(int64_t row, const Tensor& tile, bool adds,
                                  std::span<Prefetcher> prefetchers) const {
    const float scale = kernel_.scale;
    for (const Segment& segment : segments_) {
      for (int64_t strip = 0; strip < panel_strips; strip += tile_strips) {
        const Product<Packed> product = product_at(row, segment).from(0, strip);
        Vector sums[tile_rows][tile_strips * strip_vectors];
        for_each_sum(sums, product.sums, 0, [](Vector& sum, float*) HWY_ATTR { sum = splat(0); });
        add_terms_prefetching(product, std::exchange(prefetchers, {}), sums);
        double* first = tile.row<double>(0) + (strip * strip_rows);
        if (adds) {
          for_each_sum(sums, first, tile.stride, [&](Vector& sum, double* target) HWY_ATTR {
            put_term</*Adds=*/true>(sum, target, lanes, scale);
          });
        } else {
          for_each_sum(sums, first, tile.stride, [&](Vector& sum, double* target) HWY_ATTR {
            put_term</*Adds=*/false>(sum, target, lanes, scale);
          });
        }
      }
      adds = true;
    }
  }

  HWY_NOINLINE void multiply_edge(int64_t first_row, const Tensor& tile, bool adds) const {
    for (const Segment& segment : segments_) {
      multiply(product_at(first_row, segment), tile.rows, divide_up(tile.columns, strip_rows));
      for (int64_t row = 0; row < tile.rows; ++row) {
        for (int64_t column = 0; column < tile.columns; column += lanes) {
          const Vector term = load(&scratch_.sums[row][column]);
          double* target = tile.row<double>(row) + column;
          if (adds) {
            put_term</*Adds=*/true>(term, target, tile.columns - column, kernel_.scale);
          } else {
            put_term</*Adds=*/false>(term, target, tile.columns - column, kernel_.scale);
          }
        }
      }
      adds = true;
    }
  }

  const GridMatmul& kernel_;
  Scratch& scratch_;
  Cut rows_;
  Range columns_;
  std::array<Segment, max_depth / depth_granule> room_;
  // Those that are packed.
  std::span<const Segment> segments_;
  int64_t depth_ = 0;
  Side<Packed> operands_{};
  Side<Packed> strips_{};
};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
