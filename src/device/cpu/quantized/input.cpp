// Normalizes, mixes and rounds the input of a Linear on a quantized matrix.
#include "device/cpu/quantized/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "device/cpu/quantized/input.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "device/cpu/quantized/mixing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

void sum_parts(OperandBlock& block, int64_t parts) {
  const hn::FixedTag<uint8_t, part_columns> part_bytes;
  const hn::Repartition<uint64_t, decltype(part_bytes)> halves;
  for (int64_t part = 0; part < parts; ++part) {
    const auto levels =
        hn::LoadU(part_bytes, reinterpret_cast<const uint8_t*>(&block.levels[part * part_columns]));
    const auto raised =
        hn::ReduceSum(halves, hn::SumsOf8(hn::Xor(levels, hn::Set(part_bytes, 128))));
    const auto sum = static_cast<int32_t>(static_cast<int64_t>(raised) - (128 * part_columns));
    const int32_t start = -zero_code(WeightFormat::q4) * sum;
    // Without quad sums, it is the first of two halves.
    block.part_starts[part] = has_quad_sums ? start : static_cast<uint16_t>(start);
  }
}

// `format` is the one that products of whole blocks take.
void round_block(WeightFormat format, const float* mixed, int64_t columns, float size,
                 OperandBlock& block) {
  const Vector inverse = splat(inverse_of(size / 127));
  Integers sum = hn::Zero(integers);
#pragma GCC unroll 4
  for (int64_t column = 0; column < columns; column += lanes) {
    const Vector levels = hn::MulAdd(load(mixed + column), inverse, splat(rounder));
    store_low_bytes(levels, block.levels.data() + column);
    sum = hn::Add(sum, hn::BitCast(integers, levels));
  }
  // The rounder's bits are all in the upper half.
  sum = hn::ShiftRight<16>(hn::ShiftLeft<16>(sum));
  block.scale = size / static_cast<float>(127 * mixing_order(columns));

  const bool is_signed = !has_quad_sums && format == WeightFormat::q8;
  block.start =
      is_signed ? 0 : hn::ReduceSum(integers, hn::Mul(sum, hn::Set(integers, -zero_code(format))));
}

template <class Element>
void quantize_token(const Linear& kernel, int64_t token, Operands operands) {
  const MatrixShape shape = kernel.weights.shape;
  const Norm& norm = kernel.norm;
  const Element* row = kernel.input.row<Element>(token);
  const bool has_norm = norm.kind != NormKind::none;
  const Standardizer standardize =
      has_norm ? standardizer_of(norm, row, shape.columns) : Standardizer{};
  const float* weight = has_norm ? norm.weight.row<float>(0) : nullptr;
  const float* bias = has_norm && !norm.bias.empty() ? norm.bias.row<float>(0) : nullptr;
  const float* column_scales = kernel.weights.column_scales;
  const bool is_q4 = shape.format == WeightFormat::q4;
  const bool needs_parts = is_q4 && (operands.is_portable || !widens_q4(operands.tokens));
  const WeightFormat format = is_q4 ? WeightFormat::q8 : shape.format;

  for (int64_t block = 0; block < block_count(shape); ++block) {
    const int64_t first = block * block_columns;
    const int64_t count = std::min(block_columns, shape.columns - first);
    const int64_t columns = parts_in_block(shape, block) * part_columns;
    HWY_ALIGN float mixed[block_columns];
    const auto gather = [&](int64_t offset, int64_t left) HWY_ATTR {
      const int64_t column = first + offset;
      Vector value = load(row + column, left);
      if (weight != nullptr) value = hn::Mul(standardize(value), load(weight + column, left));
      if (bias != nullptr) value = hn::Add(value, load(bias + column, left));
      if (column_scales == nullptr) return value;
      return hn::Div(value, hn::LoadNOr(splat(1), floats, column_scales + column, left));
    };
    const float size = mix_block(count, columns, mixed, gather);
    round_block(format, mixed, columns, size, *operands.at(block, token));
    if (needs_parts) sum_parts(*operands.at(block, token), columns / part_columns);
  }
}

void quantize_tokens(const Linear& kernel, Range tokens, Operands operands) {
  for (int64_t token = tokens.begin; token < tokens.end; ++token) {
    if (kernel.input.dtype == DType::f32) {
      quantize_token<float>(kernel, token, operands);
    } else {
      quantize_token<Bf16>(kernel, token, operands);
    }
  }
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardlm {

void quantize_input(Isa isa, const Linear& kernel, Range tokens, Operands operands) {
  SHARDLM_BUILT_FOR(isa, quantize_tokens)(kernel, tokens, operands);
}

}  // namespace shardlm
#endif
