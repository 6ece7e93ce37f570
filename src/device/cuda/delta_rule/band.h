// A band of 32 columns of one head's matrix, which a block keeps in its registers while tokens
// pass.
//
// Columns never meet. A warp has eight of them, and its lane 4p + c has columns 2c and 2c + 1 of
// the rows p, p + 8, p + 16 and so on. Every fused multiply-add is spelled out, so that a token's
// arithmetic is the same wherever its run starts.
#pragma once

#include "device/cuda/common.h"
#include "device/ops/delta_rule.h"

namespace shardlm::gpu {

// A value for each of a lane's columns.
using Two = Vector<float, 2>;

struct BandShape {
  static constexpr int columns = StateShape::band_columns;
  static constexpr int warp_columns = 8;
  static constexpr int threads = columns / warp_columns * warp_lanes;

  // The first of this lane's two, within the band.
  static GPU_FUNCTION int own_column() {
    return (warp_index() * warp_columns) + (lane_index() % 4 * 2);
  }

  // All the lanes of a column get its sums, and this one writes them.
  static GPU_FUNCTION bool is_writer() { return lane_index() < 4; }

  // Where in each 32 elements of a vector this lane's goes, so that a lane of the band finds those
  // of four of its rows side by side. Only a matrix that goes to memory needs its rows in order.
  static GPU_FUNCTION int place_of_lane() { return (lane_index() % 8 * 4) + (lane_index() / 8); }
};

// It has `width` rows, and starts as zeros.
template <int width>
class Band : public BandShape {
  static constexpr int parts = 8;
  static constexpr int own_rows = width / parts;

 public:
  // A value for each of a lane's rows.
  using Down = std::array<Quad, own_rows / 4>;

  static GPU_FUNCTION Down own_elements(const float* vector) {
    Down elements;
    GPU_UNROLL
    for (int quad = 0; quad < own_rows / 4; ++quad) {
      elements[quad] = load_quad(vector + (quad * warp_lanes) + (4 * part()));
    }
    return elements;
  }

  // vector . matrix
  GPU_FUNCTION Two times(const Down& vector) const {
    Two totals;
    GPU_UNROLL
    for (int column = 0; column < 2; ++column) {
      Two sums{};
      GPU_UNROLL
      for (int row = 0; row < own_rows; ++row) {
        sums[row % 2] = fmaf(vector[row / 4][row % 4], state_[row][column], sums[row % 2]);
      }
      totals[column] = sums[0] + sums[1];
    }
    GPU_UNROLL
    for (int mask = 4; mask < warp_lanes; mask *= 2) {
      totals = {
          {totals[0] + shuffle_xor(totals[0], mask), totals[1] + shuffle_xor(totals[1], mask)}};
    }
    return totals;
  }

  // matrix = kept * matrix + down (x) across
  GPU_FUNCTION void update(float kept, const Down& down, const Two& across) {
    GPU_UNROLL
    for (int index = 0; index < 2 * own_rows; ++index) {
      const int row = index / 2;
      float& element = state_[row][index % 2];
      element = fmaf(down[row / 4][row % 4], across[index % 2], element * kept);
    }
  }

  // In memory, a band of so many `rows` has each warp's columns together, row by row.
  static GPU_FUNCTION void fetch_ahead(const float* band, int rows) {
    if (lane_index() == 0) {
      prefetch(band + warp_offset(rows), rows * warp_columns * int{sizeof(float)});
    }
  }

  GPU_FUNCTION void read(const float* band, int rows) {
    const Two* source = reinterpret_cast<const Two*>(band + warp_offset(rows)) + lane_index();
    GPU_UNROLL
    for (int row = 0; row < own_rows; ++row) {
      if ((row * parts) + part() < rows) state_[row] = source[row * warp_lanes];
    }
  }

  GPU_FUNCTION void write(float* band, int rows) const {
    Two* target = reinterpret_cast<Two*>(band + warp_offset(rows)) + lane_index();
    GPU_UNROLL
    for (int row = 0; row < own_rows; ++row) {
      if ((row * parts) + part() < rows) target[row * warp_lanes] = state_[row];
    }
  }

 private:
  static GPU_FUNCTION int part() { return lane_index() / 4; }
  static GPU_FUNCTION int warp_offset(int rows) { return warp_index() * warp_columns * rows; }

  std::array<Two, own_rows> state_{};
};

}  // namespace shardlm::gpu
