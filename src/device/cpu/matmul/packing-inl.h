// Lays out a Factor as either side of a Product. `Packed` is f32, or bf16 where the processor
// multiplies pairs of it. A "unit" is what fills a lane: one f32, or two bf16 adjacent in depth.
#if defined(SHARDLM_CPU_MATMUL_PACKING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_MATMUL_PACKING_INL_H
#undef SHARDLM_CPU_MATMUL_PACKING_INL_H
#else
#define SHARDLM_CPU_MATMUL_PACKING_INL_H
#endif

#include <algorithm>

#include "device/cpu/matmul/product-inl.h"
#include "device/ops/matmul.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

inline Factor slice_of(const Factor& factor, Range rows, Range depth) {
  if (factor.transposed) return {factor.tensor.slice_rows(depth).slice_columns(rows), true};
  return {factor.tensor.slice_rows(rows).slice_columns(depth), false};
}

// The elements that a packed row takes up. An odd count of lines spreads rows over the cache's
// sets.
template <class Packed>
constexpr int64_t packed_stride(int64_t depth) {
  constexpr int64_t per_line = line_bytes / sizeof(Packed);
  return (divide_up(depth, per_line) | 1) * per_line;
}

// A factor's units in the order of its memory, with zeros beyond its edges. A line is a row of the
// factor, or if that is transposed, one unit of depth.
template <class Packed, class Source, bool Transposed>
class Units {
 public:
  explicit Units(const Tensor& tensor)
      : data_(tensor.row<Source>(0)),
        rows_(tensor.rows),
        columns_(tensor.columns),
        stride_(tensor.stride) {}

  int64_t lines() const { return divide_up(rows_, height); }
  int64_t length() const { return divide_up(columns_, width); }

  bool has_whole(int64_t last_line, int64_t unit) const {
    return (last_line + 1) * height <= rows_ && (unit + lanes) * width <= columns_;
  }

  HWY_INLINE Vector whole(int64_t line, int64_t unit) const {
    return read(line, unit, lanes * width, true);
  }

  HWY_INLINE Vector partial(int64_t line, int64_t unit) const {
    const int64_t left = std::min(lanes * width, columns_ - (unit * width));
    if (line >= lines() || left <= 0) return splat(0);
    return read(line, unit, left, (line + 1) * height <= rows_);
  }

 private:
  // The rows and columns of the tensor in one unit.
  static constexpr int64_t height = Transposed ? per_lane<Packed> : 1;
  static constexpr int64_t width = Transposed ? 1 : per_lane<Packed>;

  HWY_INLINE Vector read(int64_t line, int64_t unit, int64_t count, bool has_last_row) const {
    const Source* source = data_ + (line * height * stride_) + (unit * width);
    if constexpr (width == 2) {
      const hn::Repartition<Bf16, Floats> pairs;
      return hn::BitCast(
          floats, count == 2 * lanes ? hn::LoadU(pairs, source) : hn::LoadN(pairs, source, count));
    } else if constexpr (height == 2) {
      const auto first = hn::BitCast(hn::RebindToUnsigned<Floats>(), load(source, count));
      return hn::Or(hn::BitCast(floats, hn::ShiftRight<16>(first)),
                    has_last_row ? load(source + stride_, count) : splat(0));
    } else {
      return load(source, count);
    }
  }

  const Source* data_;
  int64_t rows_;
  int64_t columns_;
  int64_t stride_;
};

// Where packed units go: unit u of line l to data[l * line_step + u / 16 * group_step + u % 16].
struct UnitTarget {
  float* data;
  int64_t line_step;
  int64_t group_step;

  float* at(int64_t line, int64_t unit) const {
    return data + (line * line_step) + (unit / strip_rows * group_step) + (unit % strip_rows);
  }
};

template <class Source>
HWY_NOINLINE void copy_units(const Source source, const UnitTarget target) {
  const int64_t length = round_up(source.length(), strip_rows);
  for (int64_t line = 0; line < source.lines(); ++line) {
    float* group = target.at(line, 0);
    int64_t unit = 0;
    for (; source.has_whole(line, unit + strip_rows - lanes); unit += strip_rows) {
#pragma GCC unroll 4
      for (int index = 0; index < strip_rows; index += lanes) {
        store(source.whole(line, unit + index), group + index);
      }
      group += target.group_step;
    }
    for (; unit < length; unit += lanes) {
      store(source.partial(line, unit), target.at(line, unit));
    }
  }
}

// Each round is a perfect shuffle, which moves one bit of a lane's number into its vector's.
HWY_INLINE void transpose(Vector (&square)[lanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    Vector mixed[lanes];
#pragma GCC unroll 8
    for (int index = 0; index < lanes / 2; ++index) {
      const Vector other = square[index + (lanes / 2)];
      mixed[2 * index] = hn::InterleaveWholeLower(floats, square[index], other);
      mixed[(2 * index) + 1] = hn::InterleaveWholeUpper(floats, square[index], other);
    }
#pragma GCC unroll 16
    for (int index = 0; index < lanes; ++index) {
      square[index] = mixed[index];
    }
  }
}

// The source's lines become the target's units.
template <class Source>
HWY_NOINLINE void transpose_units(const Source source, const UnitTarget target) {
  for (int64_t line = 0; line < round_up(source.lines(), strip_rows); line += lanes) {
    for (int64_t unit = 0; unit < source.length(); unit += lanes) {
      Vector square[lanes];
      if (source.has_whole(line + lanes - 1, unit)) {
#pragma GCC unroll 16
        for (int index = 0; index < lanes; ++index) {
          square[index] = source.whole(line + index, unit);
        }
      } else {
        HWY_ALIGN float edge[lanes][lanes];
        for (int index = 0; index < lanes; ++index) {
          store(source.partial(line + index, unit), edge[index]);
        }
#pragma GCC unroll 16
        for (int index = 0; index < lanes; ++index) {
          square[index] = load(edge[index]);
        }
      }
      transpose(square);
      float* units = target.at(unit, line);
#pragma GCC unroll 16
      for (int index = 0; index < lanes; ++index) {
        store(square[index], units + (index * target.line_step));
      }
    }
  }
}

template <class Packed, class Source>
void pack_from(const Factor& factor, bool by_depth, const UnitTarget& target) {
  const auto move = [&](const auto& units) {
    if (factor.transposed == by_depth) {
      copy_units(units, target);
    } else {
      transpose_units(units, target);
    }
  };
  if (factor.transposed) {
    move(Units<Packed, Source, true>(factor.tensor));
  } else {
    move(Units<Packed, Source, false>(factor.tensor));
  }
}

// Makes the target's lines the factor's units of depth, or else its rows. In matmul.cpp.
void pack(const Factor& factor, bool by_depth, const UnitTarget& target);

// One side of a Product.
template <class Packed>
struct Side {
  const Packed* data;
  int64_t stride;

  // Of operands.
  Side from_row(int64_t row) const { return {data + (row * stride), stride}; }
};

// Room for a factor of up to this size, in either layout.
template <class Packed, int64_t Rows, int64_t Depth>
class PackingSpace {
 public:
  Side<Packed> operands(const Factor& factor) { return operands(factor, 0, factor.columns()); }
  Side<Packed> strips(const Factor& factor) { return strips(factor, 0, factor.columns()); }

  // These two put the factor at `first`, a multiple of 16 units, in a side of that whole depth.
  Side<Packed> operands(const Factor& factor, int64_t first, int64_t depth) {
    const int64_t stride = packed_stride<Packed>(depth);
    pack(factor, false,
         {units_ + (first / per_lane<Packed>), stride / per_lane<Packed>, strip_rows});
    return {reinterpret_cast<const Packed*>(units_), stride};
  }

  Side<Packed> strips(const Factor& factor, int64_t first, int64_t depth) {
    const int64_t stride = packed_stride<Packed>(depth);
    pack(factor, true,
         {units_ + (first / per_lane<Packed> * strip_rows), strip_rows,
          stride / per_lane<Packed> * strip_rows});
    return {reinterpret_cast<const Packed*>(units_), stride};
  }

 private:
  alignas(line_bytes) float units_[round_up(Rows, strip_rows) * packed_stride<Packed>(Depth) /
                                   per_lane<Packed>];
};

// Over a range of the depth that starts on a unit.
template <class Packed>
Product<Packed> product_of(Side<Packed> operands, Side<Packed> strips, Range depth, float* sums,
                           int64_t sum_stride, bool accumulate) {
  return {.operands = operands.data + depth.begin,
          .operand_stride = operands.stride,
          .strips = strips.data + (depth.begin * strip_rows),
          .strip_columns = strips.stride,
          .depth = round_up(depth.size(), per_lane<Packed>),
          .sums = sums,
          .sum_stride = sum_stride,
          .accumulate = accumulate};
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
