// Multiplies a block of one of GGUF's quantized types, with a row of weights in each lane.
//
// In each of those types, a group of 16 or 32 weights is `scale * (code - zero) + offset`. A group's
// dot product is an exact integer, however it is reached; each lane scales and adds those from left
// to right.
#include <algorithm>
#include <array>

#include "device/cpu/formats/block_product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Codes are decoded a stretch at a time, which is one group or two.
constexpr int stretch_columns = 32;
constexpr int stretch_quads = stretch_columns / 4;
constexpr int block_stretches = block_columns / stretch_columns;

// Stands for codes that are signed bytes.
constexpr int any_byte = 255;

// All that the arithmetic needs to know of a type.
struct GroupKind {
  int columns = stretch_columns;
  // The input has a scale for each stretch, or else one for the block.
  bool scales_each_stretch = false;
  bool has_offset = false;
  int highest_code = 15;

  constexpr int per_stretch() const { return stretch_columns / columns; }
  constexpr int quads() const { return columns / 4; }
  // Without dots, so many quads' products fit the halves of a lane.
  constexpr int quads_in_shorts() const {
    return std::min<int>(quads(), std::bit_floor<unsigned>(INT16_MAX / (2 * 127 * highest_code)));
  }
};

// A token's rounded input in one block.
struct GroupOperand {
  std::array<int8_t, block_columns> levels;
  std::array<float, block_stretches> scales;
  // For each group. With an offset, the bits of the float that multiplies it. Otherwise where the
  // dot product starts, to cancel the zero.
  std::array<int32_t, 2 * block_stretches> terms;
};

// Those of a stretch's groups, for a row in each lane.
struct GroupScales {
  Vector scales[2];
  Vector offsets[2];
};

struct Stretch : GroupScales {
  Integers codes[stretch_quads];
};

// The sums of a tile within one block.
template <GroupKind Kind, bool Dots, int Rows, int Vectors>
class GroupTile {
 public:
  HWY_INLINE explicit GroupTile(const GroupOperand* operands) : operands_(operands) {
    for_each([&](int row, int vector) HWY_ATTR { sums_[row][vector] = splat(0); });
  }

  // `own` has a Stretch for each vector.
  HWY_INLINE void add(const Stretch* own, int64_t stretch) {
#pragma GCC unroll 2
    for (int part = 0; part < per_stretch; ++part) {
      const int64_t group = (stretch * per_stretch) + part;
      Integers dots[Rows][Vectors];
      for_each([&](int row, int vector) HWY_ATTR {
        dots[row][vector] =
            Kind.has_offset ? hn::Zero(integers) : splat_lane(&operands_[row].terms[group]);
      });
      add_dots_of(own, stretch, part * quads, dots);
      for_each([&](int row, int vector) HWY_ATTR {
        const GroupOperand& operand = operands_[row];
        Vector scale = own[vector].scales[part];
        if constexpr (Kind.scales_each_stretch) {
          scale = hn::Mul(scale, splat(operand.scales[stretch]));
        }
        Vector& sum = sums_[row][vector];
        sum = hn::MulAdd(hn::ConvertTo(floats, dots[row][vector]), scale, sum);
        if constexpr (Kind.has_offset) {
          sum = hn::MulAdd(own[vector].offsets[part],
                           hn::BitCast(floats, splat_lane(&operand.terms[group])), sum);
        }
      });
    }
  }

  HWY_INLINE void add_to(float* sums, bool is_first) const {
    for_each([&](int row, int vector) HWY_ATTR {
      float* target = sums + (row * panel_rows) + (vector * lanes);
      const Vector scale = splat(Kind.scales_each_stretch ? 1 : operands_[row].scales[0]);
      store(hn::MulAdd(sums_[row][vector], scale, is_first ? splat(0) : load(target)), target);
    });
  }

 private:
  static constexpr int per_stretch = Kind.per_stretch();
  static constexpr int quads = Kind.quads();

  template <class Visit>
  static HWY_INLINE void for_each(const Visit& visit) {
#pragma GCC unroll 16
    for (int index = 0; index < Rows * Vectors; ++index) {
      visit(index / Vectors, index % Vectors);
    }
  }

  HWY_INLINE void add_dots_of(const Stretch* own, int64_t stretch, int first,
                              Integers (&dots)[Rows][Vectors]) const {
    [[maybe_unused]] Shorts pairs[Rows][Vectors];
#pragma GCC unroll 8
    for (int quad = first; quad < first + quads; ++quad) {
      const auto levels = [&](int row) HWY_ATTR {
        const int64_t column = (stretch * stretch_columns) + (quad * lane_bytes);
        return hn::BitCast(signed_bytes, splat_lane(&operands_[row].levels[column]));
      };
      if constexpr (Dots) {
        for_each([&](int row, int vector) HWY_ATTR {
          settle(dots[row][vector] =
                     add_dots(dots[row][vector], own[vector].codes[quad], levels(row)));
        });
      } else if constexpr (Kind.highest_code == any_byte) {
        SignLender<Vectors> weights;
#pragma GCC unroll 2
        for (int vector = 0; vector < Vectors; ++vector) {
          weights.set(vector, own[vector].codes[quad]);
        }
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          weights.add_products(levels(row), dots[row]);
        }
      } else {
        constexpr int run = Kind.quads_in_shorts();
        for_each([&](int row, int vector) HWY_ATTR {
          Shorts& sum = pairs[row][vector];
          const Shorts products = pair_products(own[vector].codes[quad], levels(row));
          settle(sum = quad % run == 0 ? products : hn::Add(sum, products));
          if (quad % run + 1 < run) return;
          dots[row][vector] = hn::Add(dots[row][vector],
                                      hn::WidenMulPairwiseAdd(integers, sum, hn::Set(shorts, 1)));
        });
      }
    }
  }

  const GroupOperand* operands_;
  Vector sums_[Rows][Vectors];
};

// One block of some rows, times some tokens.
struct CodedProduct {
  const GroupOperand* operands;
  int64_t stretches;
  float* sums;
  bool is_first;
};

// Many tokens share the decoding of so many vectors of rows. Each vector takes two registers for
// each token: its dot products, and its sums.
constexpr int decoded_vectors = 2;
constexpr int decoded_tokens = vector_registers == 32 ? 6 : 4;
using DecodedBlock = Stretch[block_stretches][decoded_vectors];

template <GroupKind Kind, bool Dots, int Rows = decoded_tokens>
HWY_NOINLINE void multiply_decoded(const CodedProduct& product, const DecodedBlock& block,
                                   Range tokens, Lookahead& lookahead) {
  const int64_t stretches = product.stretches;
  Lookahead ahead = lookahead;
  for (; tokens.size() >= Rows; tokens.begin += Rows) {
    ahead.fetch();
    GroupTile<Kind, Dots, Rows, decoded_vectors> tile(product.operands + tokens.begin);
    for (int64_t stretch = 0; stretch < stretches; ++stretch) {
      tile.add(block[stretch], stretch);
    }
    tile.add_to(product.sums + (tokens.begin * panel_rows), product.is_first);
  }
  lookahead.catch_up_with(ahead);
  if constexpr (Rows > 1) {
    if (!tokens.empty()) multiply_decoded<Kind, Dots, Rows - 1>(product, block, tokens, lookahead);
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
