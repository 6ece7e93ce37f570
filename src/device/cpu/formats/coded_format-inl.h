// Makes the kernels of one of GGUF's quantized types from its decoder. A strip has each word of its
// rows in a line of its own.
#include <algorithm>
#include <bit>
#include <cstring>

#include "device/cpu/formats/block_format-inl.h"
#include "device/cpu/formats/coded_product-inl.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/norm/standardize-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Four words of four rows at a time, so that each store fills a quarter of a line.
HWY_INLINE void spread_four_rows(const Tensor& rows, int64_t row, int32_t* lane) {
  const hn::FixedTag<int32_t, 4> four;
  const hn::Repartition<int64_t, decltype(four)> two;
  const auto at = [&](int64_t index, int64_t word)
                      HWY_ATTR { return hn::LoadU(four, rows.row<int32_t>(row + index) + word); };
  // The last four may overlap those before.
  for (int64_t next = 0, count = rows.columns; next < count; next += 4) {
    const int64_t word = std::min(next, count - 4);
    const auto first = at(0, word);
    const auto second = at(1, word);
    const auto third = at(2, word);
    const auto fourth = at(3, word);
    const auto put = [&](int64_t line, auto upper_rows, auto lower_rows) HWY_ATTR {
      const auto upper = hn::BitCast(two, upper_rows);
      const auto lower = hn::BitCast(two, lower_rows);
      int32_t* target = lane + (line * strip_rows);
      hn::StoreU(hn::BitCast(four, hn::InterleaveLower(two, upper, lower)), four, target);
      hn::StoreU(hn::BitCast(four, hn::InterleaveUpper(two, upper, lower)), four,
                 target + strip_rows);
    };
    put(word, hn::InterleaveLower(four, first, second), hn::InterleaveLower(four, third, fourth));
    put(word + 2, hn::InterleaveUpper(four, first, second),
        hn::InterleaveUpper(four, third, fourth));
  }
}

void pack_words(const Tensor& rows, const Matrix& matrix, int64_t first_row) {
  // A piece's lines stay in the first-level cache until all 16 lanes are full.
  constexpr int64_t piece_words = 128;
  const int64_t outputs = matrix.shape.outputs;
  const int64_t pieces = divide_up(rows.columns, piece_words);
  for (Range run; run.end < rows.rows;) {
    const auto [strip, lane] = find_row(matrix, first_row + run.end);
    const int64_t room = std::min(strip_rows - lane, outputs - ((first_row + run.end) % outputs));
    run = {run.end, std::min(rows.rows, run.end + room)};
    for (int64_t index = 0; index < pieces; ++index) {
      const Range words = part_of(rows.columns, 1, pieces, index);
      const Tensor piece = rows.slice_rows(run).slice_columns(words);
      int32_t* target = reinterpret_cast<int32_t*>(strip) + (words.begin * strip_rows) + lane;
      int64_t row = 0;
      for (; row + 4 <= piece.rows; row += 4) {
        spread_four_rows(piece, row, target + row);
      }
      for (; row < piece.rows; ++row) {
        for (int64_t word = 0; word < piece.columns; ++word) {
          target[(word * strip_rows) + row] = piece.row<int32_t>(row)[word];
        }
      }
    }
  }
}

// Operands lie a block at a time.
GroupOperand* group_operand(Operands operands, int64_t block, int64_t token) {
  return reinterpret_cast<GroupOperand*>(operands.data) + (block * operands.tokens) + token;
}

int64_t group_operand_bytes(const MatrixShape& shape) {
  return round_up(block_count(shape) * int64_t{sizeof(GroupOperand)}, line_bytes);
}

void gather_group_operands(const MatrixShape& shape, Operands source, const int32_t* tokens,
                           Operands target) {
  for (int64_t block = 0; block < block_count(shape); ++block) {
    for (int64_t row = 0; row < target.tokens; ++row) {
      *group_operand(target, block, row) = *group_operand(source, block, tokens[row]);
    }
  }
}

// Returns their scale. Magnitudes are compared as bits, so that NaN wins.
template <int Columns>
HWY_INLINE float round_values(const float* values, int8_t* levels) {
  Integers largest = hn::Zero(integers);
  for (int column = 0; column < Columns; column += lanes) {
    largest = hn::Max(largest, hn::BitCast(integers, hn::Abs(load(values + column))));
  }
  const float scale = std::bit_cast<float>(hn::ReduceMax(integers, largest)) / 127;
  const Vector inverse = splat(inverse_of(scale));
  for (int column = 0; column < Columns; column += lanes) {
    store_low_bytes(hn::MulAdd(load(values + column), inverse, splat(rounder)), levels + column);
  }
  return scale;
}

HWY_INLINE void round_groups(const float* values, GroupKind kind, int zero, GroupOperand& operand) {
  if (kind.scales_each_stretch) {
    for (int64_t stretch = 0; stretch < block_stretches; ++stretch) {
      const int64_t first = stretch * stretch_columns;
      operand.scales[stretch] =
          round_values<stretch_columns>(values + first, &operand.levels[first]);
    }
  } else {
    operand.scales[0] = round_values<block_columns>(values, operand.levels.data());
  }

  constexpr int raised_by = 128;
  const hn::Repartition<uint64_t, Floats> words;
  HWY_ALIGN uint64_t eights[block_columns / 8];
  for (int64_t column = 0; column < block_columns; column += lanes * lane_bytes) {
    const auto levels =
        hn::BitCast(unsigned_bytes, hn::LoadU(signed_bytes, &operand.levels[column]));
    hn::Store(hn::SumsOf8(hn::Xor(levels, hn::Set(unsigned_bytes, raised_by))), words,
              eights + (column / 8));
  }
  const int64_t count = kind.columns / 8;
  for (int64_t group = 0; group * kind.columns < block_columns; ++group) {
    const uint64_t* own = eights + (group * count);
    const int32_t sum = static_cast<int32_t>(own[0] + own[1] + (count > 2 ? own[2] + own[3] : 0)) -
                        (raised_by * kind.columns);
    const float scale = kind.scales_each_stretch ? operand.scales[group] : 1;
    operand.terms[group] =
        kind.has_offset ? std::bit_cast<int32_t>(scale * static_cast<float>(sum)) : -zero * sum;
  }
}

template <class Element>
void round_row_in_groups(const Linear& kernel, int64_t token, Operands operands, GroupKind kind,
                         int zero) {
  const Norm& norm = kernel.norm;
  const Element* row = kernel.input.row<Element>(token);
  const int64_t columns = kernel.weights.shape.columns;
  const bool has_norm = norm.kind != NormKind::none;
  const Standardizer standardize = has_norm ? standardizer_of(norm, row, columns) : Standardizer{};
  const float* weight = has_norm ? norm.weight.row<float>(0) : nullptr;
  const float* bias = has_norm && !norm.bias.empty() ? norm.bias.row<float>(0) : nullptr;

  for (int64_t first = 0; first < columns; first += block_columns) {
    HWY_ALIGN float values[block_columns];
    // A row is whole stretches, and so whole vectors.
    const int64_t count = std::min(block_columns, columns - first);
    for (int64_t column = first; column < first + count; column += lanes) {
      Vector value = load(row + column);
      if (weight != nullptr) value = hn::Mul(standardize(value), load(weight + column));
      if (bias != nullptr) value = hn::Add(value, load(bias + column));
      store(value, values + (column - first));
    }
    std::fill(values + count, values + block_columns, 0.0F);
    round_groups(values, kind, zero, *group_operand(operands, first / block_columns, token));
  }
}

// A type's `Decoder` is made from a block's first line, at the lanes of one vector. It has:
//
//   format, kind, zero            as above
//   Stretch operator()(stretch)   the codes, scales and offsets of one stretch
template <class Decoder, bool Dots>
class CodedFormat {
 public:
  static FormatKernels kernels() {
    return {.pack = pack_words,
            .add_row = add_row,
            .unpack_block = unpack_block,
            .operand_bytes = group_operand_bytes,
            .make_operands = make_operands,
            .tokens_per_task = rounded_tokens_per_task,
            .gather_operands = gather_group_operands,
            .multiply = project};
  }

 private:
  static constexpr bool has_bytes = Decoder::kind.highest_code == any_byte;
  // x86's dots want the codes unsigned.
  static constexpr bool raises_bytes = has_bytes && Dots && !dots_are_signed;
  // Dots take codes of any size, so more types share their kernels.
  static constexpr GroupKind kind{Decoder::kind.columns, Decoder::kind.scales_each_stretch,
                                  Decoder::kind.has_offset,
                                  Dots ? any_byte : Decoder::kind.highest_code};
  static constexpr int64_t full_bytes =
      MatrixShape{.columns = block_columns, .format = Decoder::format}.strip_bytes();
  // So few tokens each decode the block for themselves.
  static constexpr int64_t most_direct_tokens = Dots && lanes == strip_rows ? 2 : 1;

  static int64_t stretches_in(const MatrixShape& shape, int64_t block) {
    return std::min(block_columns, shape.columns - (block * block_columns)) / stretch_columns;
  }

  static HWY_INLINE Stretch decode(const Decoder& decoder, int64_t index) {
    Stretch stretch = decoder(static_cast<int>(index));
    if constexpr (raises_bytes) {
#pragma GCC unroll 8
      for (Integers& codes : stretch.codes) {
        codes = hn::Xor(codes, each_byte(128));
      }
    }
    if constexpr (lends_signs<kind, Dots>) {
#pragma GCC unroll 8
      for (int quad = 0; quad < stretch_quads; ++quad) {
        stretch.sizes[quad] =
            hn::BitCast(integers, hn::Abs(hn::BitCast(signed_bytes, stretch.codes[quad])));
      }
    }
    return stretch;
  }

  static void make_operands(const Linear& kernel, Range tokens, Operands operands) {
    const auto round =
        kernel.input.dtype == DType::f32 ? round_row_in_groups<float> : round_row_in_groups<Bf16>;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      round(kernel, token, operands, kind, raises_bytes ? 128 : Decoder::zero);
    }
  }

  static HWY_NOINLINE void multiply_directly(const CodedProduct& product, const std::byte* lines,
                                             int64_t token, Lookahead& lookahead) {
    const int64_t stretches = product.stretches;
    const Decoder decoder{{lines}};
    Lookahead ahead = lookahead;
    const GroupOperand* operands = product.operands + token;
    Vector sums[1][1]{{splat(0)}};
#pragma GCC unroll 2
    for (int64_t index = 0; index < stretches; ++index) {
      ahead.fetch();
      const Stretch stretch = decode(decoder, index);
      add_stretch<kind, Dots>(&stretch, operands, index, sums);
    }
    add_tile<kind>(sums, operands, product.sums + (token * panel_rows), product.is_first);
    lookahead.catch_up_with(ahead);
  }

  static HWY_NOINLINE void decode_block(const std::byte* lines, int64_t stretches,
                                        DecodedBlock& block, int vector, Lookahead& lookahead) {
    const Decoder decoder{{lines}};
    Lookahead ahead = lookahead;
    for (int64_t index = 0; index < stretches; ++index) {
      ahead.fetch();
      const Stretch stretch = decode(decoder, index);
      Stretch& target = block[index][vector];
#pragma GCC unroll 8
      for (int quad = 0; quad < stretch_quads; ++quad) {
        target.codes[quad] = stretch.codes[quad];
        if constexpr (lends_signs<kind, Dots>) target.sizes[quad] = stretch.sizes[quad];
      }
#pragma GCC unroll 2
      for (int part = 0; part < stretch_columns / kind.columns; ++part) {
        target.scales[part] = stretch.scales[part];
        if constexpr (kind.has_offset) target.offsets[part] = stretch.offsets[part];
      }
    }
    lookahead.catch_up_with(ahead);
  }

  static void add_row(const Matrix& matrix, int64_t row, float* target) {
    const auto [strip, lane] = find_row(matrix, row);
    const std::byte* lines = strip + (lane / lanes * lanes * lane_bytes);
    const auto own = [&](const auto& vector, auto* value) {
      std::memcpy(value, reinterpret_cast<const std::byte*>(&vector) + (lane % lanes * lane_bytes),
                  lane_bytes);
    };
    for (int64_t index = 0; index < block_count(matrix.shape); ++index) {
      const int64_t stretches = stretches_in(matrix.shape, index);
      DecodedBlock block;
      Lookahead nothing;
      decode_block(lines + (index * full_bytes), stretches, block, 0, nothing);
      for (int64_t quad = 0; quad < stretches * stretch_quads; ++quad) {
        const Stretch& stretch = block[quad / stretch_quads][0];
        const int64_t part = quad % stretch_quads / kind.quads();
        std::array<int8_t, 4> codes{};
        float scale = 0;
        float offset = 0;
        own(stretch.codes[quad % stretch_quads], codes.data());
        own(stretch.scales[part], &scale);
        if constexpr (kind.has_offset) own(stretch.offsets[part], &offset);
        for (const int8_t code : codes) {
          const int level = raises_bytes ? static_cast<uint8_t>(code) - 128 : code - Decoder::zero;
          *target++ += (scale * static_cast<float>(level)) + offset;
        }
      }
    }
  }

  static void unpack_block(const Matrix& matrix, const std::byte* strip, int64_t index,
                           float* lines) {
    const int64_t stretches = stretches_in(matrix.shape, index);
    for (int64_t lane = 0; lane < strip_rows; lane += lanes) {
      DecodedBlock block;
      Lookahead nothing;
      decode_block(strip + (index * full_bytes) + (lane * lane_bytes), stretches, block, 0,
                   nothing);
      for (int64_t quad = 0; quad < stretches * stretch_quads; ++quad) {
        const Stretch& stretch = block[quad / stretch_quads][0];
        const int64_t part = quad % stretch_quads / kind.quads();
        store_quad(
            signed_codes(stretch.codes[quad % stretch_quads], raises_bytes ? 128 : Decoder::zero),
            stretch.scales[part], kind.has_offset ? stretch.offsets[part] : splat(0),
            lines + (quad * 4 * strip_rows) + lane);
      }
    }
  }

  static HWY_INLINE void multiply(const CodedProduct& product, int64_t tokens,
                                  const PanelBlock& block, const PanelBlock& next,
                                  int64_t strip_bytes) {
    const int64_t vectors = block.strips * strip_vectors;
    const bool is_direct = tokens <= most_direct_tokens;
    const int64_t calls = is_direct ? vectors * tokens * product.stretches
                                    : (vectors * product.stretches) +
                                          (vectors / decoded_vectors * (tokens / decoded_tokens));
    Lookahead ahead = block.is_streamed
                          ? look_ahead(block, next, strip_bytes, tokens, calls)
                          : Lookahead(next.data, next.strips, strip_bytes, next.bytes, calls);
    const auto lines_of = [&](int64_t vector) {
      return block.data + (vector / strip_vectors * strip_bytes) +
             (vector % strip_vectors * lanes * lane_bytes);
    };
    for (int64_t first = 0; first < vectors; first += is_direct ? 1 : decoded_vectors) {
      CodedProduct own = product;
      own.sums += first * lanes;
      if (is_direct) {
        for (int64_t token = 0; token < tokens; ++token) {
          multiply_directly(own, lines_of(first), token, ahead);
        }
        continue;
      }
      DecodedBlock decoded;
      for (int vector = 0; vector < decoded_vectors; ++vector) {
        // An odd strip is taken twice. The panel has room for the sums that nobody reads.
        decode_block(lines_of(std::min(first + vector, vectors - 1)), own.stretches, decoded,
                     vector, ahead);
      }
      multiply_decoded<kind, Dots>(own, decoded, {0, tokens}, ahead);
    }
  }

  static void project(const Linear& kernel, Operands operands, const LinearPiece& piece) {
    const MatrixShape shape = kernel.weights.shape;
    const int64_t strip_bytes = shape.strip_bytes();
    project_panels(kernel, piece, full_bytes, most_direct_tokens,
                   [&](const PanelBlock& block, const PanelBlock& next, float* sums) HWY_ATTR {
                     multiply({group_operand(operands, block.index, piece.tokens.begin),
                               stretches_in(shape, block.index), sums, block.index == 0},
                              piece.tokens.size(), block, next, strip_bytes);
                   });
  }
};

template <class Decoder>
FormatKernels coded_kernels(bool has_dots) {
  return has_dots ? CodedFormat<Decoder, may_have_dots>::kernels()
                  : CodedFormat<Decoder, always_has_dots>::kernels();
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
