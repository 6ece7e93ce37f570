// Makes the kernels of a format with mixed blocks from the little that is its own.
#if defined(SHARDLM_CPU_FORMATS_BLOCK_FORMAT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_FORMATS_BLOCK_FORMAT_INL_H
#undef SHARDLM_CPU_FORMATS_BLOCK_FORMAT_INL_H
#else
#define SHARDLM_CPU_FORMATS_BLOCK_FORMAT_INL_H
#endif

#include <cstring>

#include "device/cpu/formats/block_product-inl.h"
#include "device/cpu/matmul/linear_panels-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

// Adding this rounds a number to a whole one, and leaves that in the low bits.
constexpr float rounder = 0x1.8p23F;

HWY_INLINE void store_low_bytes(Vector values, void* target) {
  const hn::Rebind<uint8_t, Floats> narrow;
  hn::StoreU(hn::TruncateTo(narrow, hn::BitCast(hn::RebindToUnsigned<Floats>(), values)), narrow,
             static_cast<uint8_t*>(target));
}

// Stores the codes nearest to `values` times `factor`.
HWY_INLINE void store_codes(Vector values, Vector factor, int zero, int64_t column,
                            RoundedBlock& block) {
  store_low_bytes(hn::MulAdd(values, factor, splat(rounder + static_cast<float>(zero))),
                  reinterpret_cast<uint8_t*>(block.quads.data()) + column);
}

HWY_INLINE Integers signed_codes(Integers codes, int zero) {
  return hn::BitCast(integers, hn::Sub(hn::BitCast(unsigned_bytes, codes),
                                       hn::Set(unsigned_bytes, static_cast<uint8_t>(zero))));
}

// Stores scale * code + offset for the four signed bytes of each lane, in a line for each.
HWY_INLINE void store_quad(Integers codes, Vector scale, Vector offset, float* lines) {
#pragma GCC unroll 4
  for (int byte = 0; byte < 4; ++byte) {
    const Integers code = hn::ShiftRight<24>(hn::ShiftLeftSame(codes, 24 - (8 * byte)));
    store(hn::MulAdd(hn::ConvertTo(floats, code), scale, offset), lines + (byte * strip_rows));
  }
}

// With fewer, fetching their operands costs more than it saves.
constexpr int64_t least_fetched_tokens = 3;

// Each streamed strip passes all the operands, and pushes them out of the first-level cache.
HWY_INLINE void fetch_operands(const OperandBlock* first, int64_t tokens) {
  for (int64_t offset = 0; offset < tokens * int64_t{sizeof(OperandBlock)}; offset += line_bytes) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(first) + offset);
  }
}

// Rounds a row's mixed block, whose largest magnitude is `size`, into that row's lane.
using StoreBlock = void(float* mixed, int64_t columns, float size, std::byte* lane);
using ReadLevels = void(const std::byte* lane, int64_t parts, float* levels);
using SumParts = void(OperandBlock& block, int64_t parts);

// In blocks.cpp: the mixing, and all else that is the same for every such format.
void pack_blocks(const Tensor& rows, const Matrix& matrix, int64_t first_row,
                 StoreBlock* store_block);
void add_block_row(const Matrix& matrix, int64_t row, float* target, ReadLevels* read_levels);
int64_t block_operand_bytes(const MatrixShape& shape);
// Each block's start cancels `code_offset`. `sum_parts` may be null.
void make_block_operands(const Linear& kernel, Range tokens, Operands operands, int code_offset,
                         SumParts* sum_parts);
void gather_block_operands(const MatrixShape& shape, Operands source, const int32_t* tokens,
                           Operands target);

// In transpose.cpp. Turns a block's mixed weights, with a line of 16 rows for each column, into the
// weights.
void unmix_lines(const Matrix& matrix, int64_t block, float* lines);

// A format's `Codec` derives from this, and says how a part's four quads are packed:
//
//   uint32_t line_of(const uint32_t* quads, int line)     a row's lane of one of the part's lines
//   int code_of(const auto& byte_in_line, int64_t quad)   one code, as it is stored
//   Integers load_codes(const std::byte* part, int quad)  a quad of those in each lane
//
// It may also replace any of the public members.
template <class Codec, WeightFormat Format, bool Dots>
class BlockFormat {
 public:
  static_assert(traits_of(Format).input == InputRounding::mixed_blocks);
  static constexpr WeightFormat format = Format;
  // What the registers have room for, beside the decoding.
  static constexpr int most_dots = vector_registers == 32 ? 12 : 8;
  // Decoding leaves little time for more.
  static constexpr int most_streamed_tokens = 2;

  static FormatKernels kernels() {
    return {.pack = pack,
            .add_row = add_row,
            .unpack_block = unpack_block,
            .operand_bytes = block_operand_bytes,
            .make_operands = Codec::make_operands,
            .tokens_per_task = rounded_tokens_per_task,
            .gather_operands = gather_block_operands,
            .multiply = project};
  }

  static void round(const float* mixed, int64_t columns, float size, RoundedBlock& block) {
    block.scale = size / static_cast<float>(traits_of(Format).highest_code);
    const Vector inverse = splat(inverse_of(block.scale));
    const int zero = zero_code(Format);
    for (int64_t column = 0; column < columns; column += lanes) {
      store_codes(load(mixed + column), inverse, zero, column, block);
    }
  }

  static void make_operands(const Linear& kernel, Range tokens, Operands operands) {
    make_block_operands(kernel, tokens, operands, zero_code(Format), nullptr);
  }

  static HWY_INLINE int32_t start_of(const OperandBlock& operands) { return operands.start; }

  // A quad's codes as signed bytes, with their zero taken off.
  static HWY_INLINE Integers load_signed_codes(const std::byte* part, int quad) {
    return signed_codes(Codec::load_codes(part, quad), zero_code(Format));
  }

  static HWY_INLINE Vector load_factors(const std::byte* /*block*/, int64_t /*part*/) {
    return splat(1);
  }

  template <int Rows, int Vectors>
  static HWY_INLINE void add_part(const PartPlace& at, const OperandBlock* operands,
                                  Integers (&dots)[Rows][Vectors]) {
#pragma GCC unroll 4
    for (int quad = 0; quad < part_quads; ++quad) {
      Integers codes[Vectors];
#pragma GCC unroll 8
      for (int vector = 0; vector < Vectors; ++vector) {
        codes[vector] = Codec::load_codes(at.codes + at.offset(vector), quad);
      }
#pragma GCC unroll 32
      for (int index = 0; index < Rows * Vectors; ++index) {
        Integers& own = dots[index / Vectors][index % Vectors];
        own = add_quad<Dots>(own, codes[index % Vectors],
                             quad_of(operands[index / Vectors], at.part, quad));
        settle(own);
      }
    }
  }

  // Multiplies a block by `rows` of the operands' tokens, in the way that suits the processor and
  // their number. `look_ahead(calls)` makes the Lookahead for a way that calls it so often.
  template <class LookAhead>
  static HWY_INLINE void multiply(const BlockProduct& product, int64_t rows, int64_t strips,
                                  Operands /*operands*/, const LookAhead& look_ahead) {
    Lookahead ahead = look_ahead(fetches_in_tiles(product, rows, strips, Codec::most_dots));
    multiply_block<Codec>(product, {0, rows}, strips, ahead);
  }

 protected:
  static HWY_INLINE int64_t fetches_in_tiles(const BlockProduct& product, int64_t rows,
                                             int64_t strips, int dots) {
    return product.parts * divide_up(rows * strips * strip_vectors, dots);
  }

 private:
  static void store_block(float* mixed, int64_t columns, float size, std::byte* lane) {
    const int64_t parts = columns / part_columns;
    RoundedBlock block;
    Codec::round(mixed, columns, size, block);
    const auto put = [&lane](auto word) {
      std::memcpy(lane, &word, lane_bytes);
      lane += line_bytes;
    };
    put(block.scale);
    for (int64_t line = 1; line < header_bytes(Format, parts) / line_bytes; ++line) {
      put(block.factor_bits[line - 1]);
    }
    constexpr int lines = part_lines(Format);
    for (int64_t part = 0; part < parts; ++part) {
#pragma GCC unroll 4
      for (int line = 0; line < lines; ++line) {
        put(Codec::line_of(&block.quads[part * part_quads], line));
      }
    }
  }

  static void read_levels(const std::byte* lane, int64_t parts, float* levels) {
    for (int64_t column = 0; column < parts * part_columns; ++column) {
      const int64_t part = column / part_columns;
      const auto byte = [&](int64_t line) {
        return std::to_integer<int>(lane[header_bytes(Format, parts) + (column % 4) +
                                         (((part * part_lines(Format)) + line) * line_bytes)]);
      };
      int level = Codec::code_of(byte, column / 4 % part_quads) - zero_code(Format);
      if constexpr (has_factors(Format)) {
        uint32_t bits = 0;
        std::memcpy(&bits, lane + ((1 + (part / parts_per_factor_line)) * line_bytes), lane_bytes);
        level *= factor_of(static_cast<int>((bits >> (4 * (part % parts_per_factor_line))) & 15));
      }
      levels[column] = static_cast<float>(level);
    }
  }

  static void pack(const Tensor& rows, const Matrix& matrix, int64_t first_row) {
    pack_blocks(rows, matrix, first_row, store_block);
  }

  static void add_row(const Matrix& matrix, int64_t row, float* target) {
    add_block_row(matrix, row, target, read_levels);
  }

  static void unpack_block(const Matrix& matrix, const std::byte* strip, int64_t block,
                           float* lines) {
    const int64_t parts = parts_in_block(matrix.shape, block);
    for (int64_t lane = 0; lane < strip_rows; lane += lanes) {
      const std::byte* header = strip + (block * block_bytes(Format)) + (lane * lane_bytes);
      const std::byte* codes = header + header_bytes(Format, parts);
      float* target = lines + lane;
      for (int64_t part = 0; part < parts; ++part, codes += part_lines(Format) * line_bytes) {
        const Vector scale =
            hn::Mul(hn::BitCast(floats, load_line(header, 0)), Codec::load_factors(header, part));
#pragma GCC unroll 4
        for (int quad = 0; quad < part_quads; ++quad, target += 4 * strip_rows) {
          store_quad(Codec::load_signed_codes(codes, quad), scale, splat(0), target);
        }
      }
    }
    unmix_lines(matrix, block, lines);
  }

  static void project(const Linear& kernel, Operands operands, const LinearPiece& piece) {
    const MatrixShape shape = kernel.weights.shape;
    const int64_t strip_bytes = shape.strip_bytes();
    const int64_t blocks = block_count(shape);
    const int64_t rows = piece.tokens.size();
    project_panels(kernel, piece, block_bytes(Format), Codec::most_streamed_tokens,
                   [&](const PanelBlock& block, const PanelBlock& next, float* sums) {
                     const BlockProduct product{
                         operand_block(operands, block.index, piece.tokens.begin),
                         block.data,
                         strip_bytes,
                         parts_in_block(shape, block.index),
                         sums,
                         block.index == 0};
                     if (block.is_streamed && rows >= least_fetched_tokens) {
                       const int64_t following = block.index + 1 < blocks ? block.index + 1 : 0;
                       fetch_operands(operand_block(operands, following, piece.tokens.begin), rows);
                     }
                     Codec::multiply(product, rows, block.strips, operands, [&](int64_t calls) {
                       return look_ahead(block, next, strip_bytes, rows, calls);
                     });
                   });
  }
};

// A format's kernels for this processor. Only what some processor can run is built.
template <template <bool> class Codec>
FormatKernels kernels_with(bool has_dots) {
  return has_dots ? Codec<may_have_dots>::kernels() : Codec<always_has_dots>::kernels();
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
