// Quantizes rows of weights, and restores rows of an embedding. In each kernel
// a warp takes one block of one row.
#pragma once

#include "device/cuda/formats/codes.h"
#include "device/cuda/formats/mixing.h"
#include "device/ops/rows.h"

namespace shardlm::gpu {

// For kernels with a warp for each block of each row.
struct Blockwise : Elementwise {
  StoredMatrix stored;

  Grid grid(int64_t rows) const { return Elementwise::grid(rows, stored.blocks * warp_lanes); }

  // Its item is the block.
  GPU_FUNCTION Place place() const {
    const auto [row, thread] = Elementwise::place(stored.blocks * warp_lanes);
    return {row, thread / warp_lanes};
  }
};

// The lane of a product that takes this lane's slice of a row, and on which side.
struct Reader {
  int lane;
  int side;

  static GPU_FUNCTION Reader of(int64_t row) {
    const auto in_strip = static_cast<int>(row % strip_rows);
    return {(in_strip % 8 * 4) + SlicePlace{}.part, in_strip / 8};
  }
};

struct RoundedSlice {
  SliceBytes codes;
  float scale;
  uint32_t factor_bits;
};

GPU_FUNCTION float nearest_level(float weight, float factor) {
  return nearest_within(weight * (1 / factor), -8, 7) * factor;
}

// The bits of the factor that leaves this lane's part the least squared error.
GPU_FUNCTION int best_factor(const Slice& weights) {
  float highest = 0;
  float deepest = 0;
  GPU_UNROLL
  for (const float weight : weights) {
    highest = fmaxf(highest, weight);
    deepest = fmaxf(deepest, -weight);
  }
  highest = warp_max<2>(highest);
  deepest = warp_max<2>(deepest);
  // The extreme weight goes to the negative codes, which reach further.
  const int first = highest > deepest ? 8 : 0;
  int best = first;
  float least_error = infinity;
  GPU_NO_UNROLL
  for (int offset = 0; offset < 8; ++offset) {
    const auto factor = static_cast<float>(factor_of(first + offset));
    float error = 0;
    GPU_UNROLL
    for (const float weight : weights) {
      const float residue = weight - nearest_level(weight, factor);
      error += residue * residue;
    }
    error = warp_sum<2>(error);
    if (error < least_error) {
      best = first + offset;
      least_error = error;
    }
  }
  return best;
}

GPU_FUNCTION RoundedSlice round_in_parts(Slice weights, float size) {
  const float first_scale = size / q4_extreme_level;
  GPU_UNROLL
  for (float& weight : weights) {
    weight *= inverse_of(first_scale);
  }
  const int bits = best_factor(weights);
  const auto factor = static_cast<float>(factor_of(bits));

  // The scale is then fitted to the levels by least squares.
  float products = 0;
  float squares = 0;
  GPU_UNROLL
  for (const float weight : weights) {
    const float level = nearest_level(weight, factor);
    products += level * weight;
    squares += level * level;
  }
  products = warp_sum(products);
  squares = warp_sum(squares);
  return {round_to_bytes(weights, 1 / factor, -8, 7, stored_zero<WeightFormat::q4>),
          first_scale * (squares > 0 ? products / squares : 1), static_cast<uint32_t>(bits)};
}

template <WeightFormat format>
struct QuantizeKernel : Blockwise {
  Tensor source;
  // Among the padded rows.
  int64_t first_row;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, block] = place();
    if (block >= stored.blocks) return;
    Slice weights = read(row, slice_start(block));
    const float size = mix(weights, stored.order_of(block));
    write(round(weights, size),
          stored.block<format>(static_cast<int>((first_row + row) / strip_rows), block),
          Reader::of(first_row + row));
  }

 private:
  static constexpr int top = traits_of(format).highest_code;

  GPU_FUNCTION Slice read(int row, int first) const {
    const float* column_scales = stored.matrix.column_scales;
    Slice weights{};
    GPU_UNROLL
    for (int index = 0; index < slice_columns; ++index) {
      const int column = first + index;
      if (column < source.columns) {
        weights[index] =
            load(source, row, column) * (column_scales == nullptr ? 1 : column_scales[column]);
      }
    }
    return weights;
  }

  static GPU_FUNCTION RoundedSlice round(const Slice& weights, float size) {
    if constexpr (is_factored<format>) {
      return round_in_parts(weights, size);
    } else {
      const int zero = code_width<format> == 8 ? 0 : stored_zero<format>;
      return {round_to_bytes(weights, inverse_of(size / top), -top, top, zero), size / top, 0};
    }
  }

  // The bits of this lane and of another.
  static GPU_FUNCTION uint32_t joined(uint32_t bits, int lane_mask) {
    return bits | bits_of(shuffle_xor(float_from_bits(bits), lane_mask));
  }

  static GPU_FUNCTION void write(const RoundedSlice& slice, const StoredBlock<format>& target,
                                 Reader reader) {
    const auto [lane, side] = reader;
    const SlicePlace own;
    const uint32_t first = slice.codes[0];
    const uint32_t last = slice.codes[1];
    const bool is_stored = own.group < target.groups;
    if (lane_index() == 0) target.scales(lane)[side] = slice.scale;
    if constexpr (code_width<format> == 6) {
      const uint32_t tops = ((first >> 4) & 0x03030303U) | ((last >> 2) & 0x0C0C0C0CU);
      const uint32_t both = joined(tops << (4 * own.half), 1);
      if (is_stored && own.half == 0) target.top_bits(own.group, lane)[side] = both;
    }
    if constexpr (is_factored<format>) {
      const uint32_t both = joined(slice.factor_bits << (own.group % 2 * 4), 8);
      if (is_stored && own.half == 0 && own.group % 2 == 0) {
        target.factors(own.group, lane)[side] = static_cast<uint8_t>(both);
      }
    }
    if (!is_stored) return;
    if constexpr (code_width<format> == 8) {
      target.chunk(own.group, own.half, lane)[side] = first;
      target.chunk(own.group, own.half, lane)[2 + side] = last;
    } else {
      target.chunk(own.group, 0, lane)[(2 * own.half) + side] =
          (first & 0x0F0F0F0FU) | ((last & 0x0F0F0F0FU) << 4);
    }
  }
};

template <WeightFormat format>
struct QuantizedEmbedKernel : Blockwise {
  Embed embed;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [token, block] = place();
    if (block >= stored.blocks) return;
    const int64_t row = row_of<int32_t>(embed.ids, 0)[token] - embed.first_id;
    const bool has_row = 0 <= row && row < embed.table.shape.outputs;
    const Slice values = has_row ? restore(row, block) : Slice{};
    const float* column_scales = embed.table.column_scales;
    auto* output = row_of<float>(embed.output, token);
    GPU_UNROLL
    for (int index = 0; index < slice_columns; ++index) {
      const int column = slice_start(block) + index;
      if (column < embed.output.columns) {
        const float value = values[index] / (column_scales == nullptr ? 1 : column_scales[column]);
        output[column] = embed.accumulate ? output[column] + value : value;
      }
    }
  }

 private:
  GPU_FUNCTION Slice restore(int64_t row, int block) const {
    const auto [lane, side] = Reader::of(row);
    const SlicePlace own;
    const Levels levels =
        Codes<format>(stored.block<format>(static_cast<int>(row / strip_rows), block), lane)
            .decode();
    const Chunk& words = levels.halves[(2 * own.group) + own.half];
    Slice values{};
    GPU_UNROLL
    for (int index = 0; index < slice_columns; ++index) {
      values[index] = static_cast<int8_t>(words[(index / 4 * 2) + side] >> (index % 4 * 8));
    }
    const int order = stored.order_of(block);
    transform(values, order);
    flip_signs(values);
    GPU_UNROLL
    for (float& value : values) {
      value *= levels.scales[side] / static_cast<float>(order);
    }
    return values;
  }
};

}  // namespace shardlm::gpu
