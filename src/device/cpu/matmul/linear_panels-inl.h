// The part of Linear that every format shares: it takes a matrix a few strips at a time, and
// applies the bias, activation and gate to their sums.
#if defined(SHARDLM_CPU_MATMUL_LINEAR_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_MATMUL_LINEAR_PANELS_INL_H
#undef SHARDLM_CPU_MATMUL_LINEAR_PANELS_INL_H
#else
#define SHARDLM_CPU_MATMUL_LINEAR_PANELS_INL_H
#endif

#include <algorithm>

#include "device/cpu/formats/format.h"
#include "device/cpu/matmul/product-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Turns the tokens' sums, which are in the order of the strips, into their outputs. In product.cpp.
void finish_outputs(const Linear& kernel, const float* sums, Range tokens, Range outputs);

// In place of that, for a piece with rows and weights. Its kernel only adds to the output.
template <class Target>
HWY_INLINE void scatter_outputs(const Linear& kernel, const LinearPiece& piece, const float* sums,
                                Range outputs) {
  for (int64_t token = piece.tokens.begin; token < piece.tokens.end; ++token, sums += panel_rows) {
    const Vector weight = splat(piece.weights[token]);
    Target* target = kernel.output.row<Target>(piece.rows[token]) + outputs.begin;
    for (int64_t index = 0; index < outputs.size(); index += lanes) {
      const int64_t left = outputs.size() - index;
      store(hn::Add(load(target + index, left), hn::Mul(load(sums + index), weight)),
            target + index, left);
    }
  }
}

// Comes before that, as a bias is weighed too.
inline HWY_NOINLINE void add_bias(const Tensor& bias, float* sums, int64_t tokens, Range outputs) {
  for (int64_t index = 0; index < outputs.size(); index += lanes) {
    const Vector own = load(bias.row<float>(0) + outputs.begin + index, outputs.size() - index);
    for (int64_t token = 0; token < tokens; ++token) {
      float* sum = sums + (token * panel_rows) + index;
      store(hn::Add(load(sum), own), sum);
    }
  }
}

HWY_INLINE void fetch_scattered(const Linear& kernel, const LinearPiece& piece, Range outputs) {
  const Tensor part = kernel.output.slice_columns(outputs);
  for (int64_t token = piece.tokens.begin; token < piece.tokens.end; ++token) {
    for (int64_t offset = 0; offset < part.row_bytes(); offset += line_bytes) {
      fetch_line(part.row(piece.rows[token]) + offset);
    }
  }
}

// One block of a panel's strips.
struct PanelBlock {
  const std::byte* data;
  int64_t strips;
  int64_t index;
  // Of one strip.
  int64_t bytes;
  // The strips pass one by one, and so in the order of their addresses.
  bool is_streamed = false;
};

// Many tokens leave time to fetch the whole next block. For so few that a tile spans the panel,
// memory was measured to deliver more when the fetches stay just ahead of the loads, unless a block
// is as short as q4's.
HWY_INLINE Lookahead look_ahead(const PanelBlock& block, const PanelBlock& next,
                                int64_t strip_bytes, int64_t tokens, int64_t calls) {
  constexpr int64_t short_lead = 16 * line_bytes;
  constexpr int64_t short_block = 35 * line_bytes;
  constexpr int64_t stream_lead = 128 * line_bytes;
  if (block.is_streamed) return Lookahead::in_order(block.data + stream_lead, block.bytes, calls);
  if (tokens * strip_vectors > 4 || block.bytes <= short_block || next.strips != block.strips) {
    return {next.data, next.strips, strip_bytes, next.bytes, calls};
  }
  Lookahead near(block.data + short_lead, block.strips, strip_bytes, block.bytes, calls);
  near.divert(block.data + block.bytes, next.data);
  return near;
}

// Multiplies a panel's strips one after the other. `first` is its first block.
template <class Multiply>
HWY_INLINE void stream_strips(const PanelBlock& first, int64_t strip_bytes, float* sums,
                              const Multiply& multiply) {
  for (int64_t strip = 0; strip < first.strips; ++strip) {
    for (int64_t index = 0, offset = 0; offset < strip_bytes; ++index, offset += first.bytes) {
      multiply({.data = first.data + (strip * strip_bytes) + offset,
                .strips = 1,
                .index = index,
                .bytes = std::min(first.bytes, strip_bytes - offset),
                .is_streamed = true},
               {}, sums + (strip * strip_rows));
    }
  }
}

// Cuts strips into blocks of `block_bytes`, so that a panel's block stays in the first-level cache
// while all the tokens pass. `multiply(block, next, sums)` adds a block's terms to panel_rows sums
// for each token, and may fetch `next` meanwhile. Up to `most_streamed_tokens` may take the strips
// one by one instead, with no `next`; with more, so narrow a tile is bound by arithmetic.
template <class Multiply>
void project_panels(const Linear& kernel, const LinearPiece& piece, int64_t block_bytes,
                    int64_t most_streamed_tokens, const Multiply& multiply) {
  const int64_t rows_per_output = kernel.weights.shape.gated ? 2 : 1;
  const int64_t panel_outputs = panel_rows / rows_per_output;
  const int64_t strip_bytes = kernel.weights.shape.strip_bytes();
  const int64_t blocks = divide_up(strip_bytes, block_bytes);
  const auto block_at = [&](int64_t first, int64_t index) -> PanelBlock {
    const int64_t outputs = std::min(panel_outputs, piece.horizon - first);
    if (outputs <= 0) return {};
    const int64_t strip = first / strip_rows * rows_per_output;
    return {kernel.weights.data + (strip * strip_bytes) + (index * block_bytes),
            divide_up(outputs, strip_rows) * rows_per_output, index,
            std::min(block_bytes, strip_bytes - (index * block_bytes))};
  };

  // Only Zen 5's best instruction set was measured to gain in every format.
  const bool streams =
      has_bf16_dots && piece.tokens.size() <= most_streamed_tokens && prefers_one_stream();

  HWY_ALIGN float sums[max_linear_tokens][panel_rows];
  for (int64_t first = piece.outputs.begin; first < piece.outputs.end; first += panel_outputs) {
    const Range panel{first, std::min(piece.outputs.end, first + panel_outputs)};
    if (piece.rows != nullptr) fetch_scattered(kernel, piece, panel);
    if (streams) {
      stream_strips(block_at(first, 0), strip_bytes, &sums[0][0], multiply);
    } else {
      for (int64_t index = 0; index < blocks; ++index) {
        const bool is_last = index + 1 == blocks;
        multiply(block_at(first, index),
                 is_last ? block_at(first + panel_outputs, 0) : block_at(first, index + 1),
                 &sums[0][0]);
      }
    }
    if (piece.rows != nullptr) {
      if (!kernel.bias.empty()) add_bias(kernel.bias, &sums[0][0], piece.tokens.size(), panel);
      if (kernel.output.dtype == DType::f32) {
        scatter_outputs<float>(kernel, piece, &sums[0][0], panel);
      } else {
        scatter_outputs<Bf16>(kernel, piece, &sums[0][0], panel);
      }
      continue;
    }
    // A few tokens at a time, whose lines of output stay in the cache until they are whole.
    for (int64_t token = 0; token < piece.tokens.size(); token += tile_rows) {
      const int64_t begin = piece.tokens.begin + token;
      finish_outputs(kernel, sums[token], {begin, std::min(piece.tokens.end, begin + tile_rows)},
                     panel);
    }
  }
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
