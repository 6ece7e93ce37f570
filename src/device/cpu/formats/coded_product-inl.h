// Multiplies a block of one of GGUF's quantized types, with a row of weights in each lane.
//
// In each of those types, a group of 16 or 32 weights is `scale * (code - zero) + offset`. A
// group's dot product is an exact integer, however it is reached; each lane scales and adds those
// from left to right.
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

// With the scales and offsets of its groups, for a row in each lane.
struct Stretch {
  Integers codes[stretch_quads];
  // Only where the codes lend their signs to the input: their magnitudes.
  Integers sizes[stretch_quads];
  Vector scales[2];
  Vector offsets[2];
};

template <GroupKind Kind, bool Dots>
constexpr bool lends_signs = !Dots && Kind.highest_code == any_byte;

// The functions below keep a tile in registers, which GCC does not manage through lambdas.

// Adds one quad's products. Without dots, `pairs` has those that are yet to be widened.
template <GroupKind Kind, bool Dots, int Rows, int Vectors>
HWY_INLINE void add_group_quad(const Stretch* own, int quad, const int8_t* levels,
                               Shorts (&pairs)[Rows][Vectors], Integers (&dots)[Rows][Vectors]) {
  Integers codes[Vectors];
  SignLender<Vectors> lender;
#pragma GCC unroll 4
  for (int vector = 0; vector < Vectors; ++vector) {
    codes[vector] = own[vector].codes[quad];
    if constexpr (Rows > 1) settle(codes[vector]);
    if constexpr (lends_signs<Kind, Dots>) {
      lender.weights[vector] = hn::BitCast(signed_bytes, codes[vector]);
      lender.sizes[vector] = own[vector].sizes[quad];
      if constexpr (Rows > 1) settle(lender.sizes[vector]);
    }
  }
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) {
    const auto input = hn::BitCast(
        signed_bytes, splat_lane(levels + (row * sizeof(GroupOperand)) + (quad * lane_bytes)));
    if constexpr (lends_signs<Kind, Dots>) {
      lender.add_products(input, dots[row], /*is_first=*/quad % Kind.quads() == 0);
      continue;
    }
#pragma GCC unroll 4
    for (int vector = 0; vector < Vectors; ++vector) {
      Integers& dot = dots[row][vector];
      if constexpr (Dots) {
        settle(dot = add_dots(dot, codes[vector], input));
      } else if constexpr (!lends_signs<Kind, Dots>) {
        constexpr int run = Kind.quads_in_shorts();
        Shorts& sum = pairs[row][vector];
        const Shorts products = pair_products(codes[vector], input);
        settle(sum = quad % run == 0 ? products : hn::Add(sum, products));
        if (quad % run + 1 == run) {
          dot = hn::Add(dot, hn::WidenMulPairwiseAdd(integers, sum, hn::Set(shorts, 1)));
        }
      }
    }
  }
}

// Adds a stretch to a tile's sums within the block. `own` has a Stretch for each vector.
template <GroupKind Kind, bool Dots, int Rows, int Vectors>
HWY_INLINE void add_stretch(const Stretch* own, const GroupOperand* operands, int64_t stretch,
                            Vector (&sums)[Rows][Vectors]) {
  constexpr int per_stretch = Kind.per_stretch();
  constexpr int quads = Kind.quads();
  const int8_t* levels = operands->levels.data() + (stretch * stretch_columns);
#pragma GCC unroll 2
  for (int part = 0; part < per_stretch; ++part) {
    const int64_t group = (stretch * per_stretch) + part;
    Integers dots[Rows][Vectors];
    Shorts pairs[Rows][Vectors];
#pragma GCC unroll 16
    for (int index = 0; index < Rows * Vectors; ++index) {
      constexpr bool starts_at_zero = Kind.has_offset || lends_signs<Kind, Dots>;
      dots[index / Vectors][index % Vectors] =
          starts_at_zero ? hn::Zero(integers)
                         : hn::Set(integers, operands[index / Vectors].terms[group]);
    }
#pragma GCC unroll 8
    for (int quad = 0; quad < quads; ++quad) {
      add_group_quad<Kind, Dots>(own, (part * quads) + quad, levels, pairs, dots);
    }
#pragma GCC unroll 16
    for (int index = 0; index < Rows * Vectors; ++index) {
      const GroupOperand& operand = operands[index / Vectors];
      const Stretch& weights = own[index % Vectors];
      Vector scale = weights.scales[part];
      if constexpr (Kind.scales_each_stretch)
        scale = hn::Mul(scale, splat(operand.scales[stretch]));
      Vector& sum = sums[index / Vectors][index % Vectors];
      sum = hn::MulAdd(hn::ConvertTo(floats, dots[index / Vectors][index % Vectors]), scale, sum);
      if constexpr (Kind.has_offset) {
        sum = hn::MulAdd(weights.offsets[part], splat(std::bit_cast<float>(operand.terms[group])),
                         sum);
      }
    }
  }
}

template <int Rows, int Vectors>
HWY_INLINE void clear_tile(Vector (&sums)[Rows][Vectors]) {
#pragma GCC unroll 16
  for (int index = 0; index < Rows * Vectors; ++index) {
    sums[index / Vectors][index % Vectors] = splat(0);
  }
}

// Adds those sums to the panel's.
template <GroupKind Kind, int Rows, int Vectors>
HWY_INLINE void add_tile(const Vector (&sums)[Rows][Vectors], const GroupOperand* operands,
                         float* panel, bool is_first) {
  HWY_ALIGN static constexpr float zeros[Rows * panel_rows]{};
  const float* earlier = is_first ? zeros : panel;
#pragma GCC unroll 16
  for (int index = 0; index < Rows * Vectors; ++index) {
    const int row = index / Vectors;
    const int64_t place = (row * panel_rows) + (index % Vectors * lanes);
    const Vector scale = splat(Kind.scales_each_stretch ? 1 : operands[row].scales[0]);
    store(hn::MulAdd(sums[row][index % Vectors], scale, load(earlier + place)), panel + place);
  }
}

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
    const GroupOperand* operands = product.operands + tokens.begin;
    Vector sums[Rows][decoded_vectors];
    clear_tile(sums);
    for (int64_t stretch = 0; stretch < stretches; ++stretch) {
      add_stretch<Kind, Dots>(block[stretch], operands, stretch, sums);
    }
    add_tile<Kind>(sums, operands, product.sums + (tokens.begin * panel_rows), product.is_first);
  }
  lookahead.catch_up_with(ahead);
  if constexpr (Rows > 1) {
    if (!tokens.empty()) multiply_decoded<Kind, Dots, Rows - 1>(product, block, tokens, lookahead);
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
