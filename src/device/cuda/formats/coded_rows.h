// Stores rows of GGUF's quantized types in the GPU's layout, and decodes them to floats.
#pragma once

#include "device/cuda/formats/coded_decoders.h"

namespace shardlm::gpu {

// A thread for each word.
struct StoreCodedKernel : Elementwise {
  Tensor source;  // i32
  CodedStrips target;
  // Among the padded rows.
  int64_t first_row;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, word] = place(source.columns);
    if (word >= source.columns) return;
    const auto in_strip = static_cast<int>((first_row + row) % strip_rows);
    auto* pairs =
        reinterpret_cast<WordPair*>(target.unit(first_row + row, word / target.unit_words));
    const int pair = CodedWords::first_pair(in_strip, target.unit_words) +
                     (word % target.unit_words * CodedWords::line_pairs);
    pairs[pair][in_strip / 8] = row_of<uint32_t>(source, row)[word];
  }
};

// Four threads take a unit of a row, and a block takes a few units of 16 rows.
struct DecodeRows {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 2;
  static constexpr int unit_threads = 4 * strip_rows;
  static constexpr int block_units = max_threads / unit_threads;

  CodedStrips source;
  // The target's row i is the source's `first_row` plus ids[i], or plus i if there are no ids.
  const int32_t* ids;
  int64_t first_row;
  // A row that is not among these gives zeros.
  int64_t source_rows;
  // f32 or bf16, with the padding of the rows. It holds quads.
  Tensor target;

  Grid grid() const {
    return {.x = divide_up(target.rows, strip_rows),
            .y = divide_up(source.units, block_units),
            .threads = max_threads};
  }
};

template <WeightFormat format>
struct DecodeRowsKernel : DecodeRows {
  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int row = (block_index().x * int{strip_rows}) + (thread_index() % unit_threads / 4);
    const int unit = (block_index().y * block_units) + (thread_index() / unit_threads);
    if (row >= target.rows || unit >= source.units) return;
    const int64_t wanted = first_row + (ids == nullptr ? row : ids[row]);
    const int quad = thread_index() % 4;

    // Every load comes before the first store, so that all are in flight at once.
    Quads values{};
    if (0 <= wanted && wanted < source_rows) {
      const auto in_strip = static_cast<int>(wanted % strip_rows);
      values = decode(
          {{CodedWords::of(source.unit(wanted, unit), Decoder::unit_words, in_strip), quad}});
    }
    const int column = (unit * Decoder::unit_columns) + (4 * quad);
    if (target.dtype == DType::f32) {
      write(row_of<float>(target, row) + column, values);
    } else {
      write(row_of<Bf16>(target, row) + column, values);
    }
  }

 private:
  using Decoder = DecoderOf<format>;
  static constexpr int spans = Decoder::unit_columns / span_columns;
  using Quads = std::array<Quad, spans>;

  static GPU_FUNCTION float scale_of(const Decoder& decoder, int group) {
    if constexpr (Decoder::has_factors) {
      return decoder.scale() * static_cast<float>(decoder.factor(group));
    } else {
      return decoder.scale(group);
    }
  }

  static GPU_FUNCTION float offset_of(const Decoder& decoder, int group) {
    if constexpr (Decoder::has_factors) {
      return decoder.offset() * static_cast<float>(signed_byte(decoder.minimums(group), 0));
    } else {
      return decoder.offset(group);
    }
  }

  // No product rounds, so the values are the file's own.
  static GPU_FUNCTION Quads decode(const Decoder& decoder) {
    Quads values{};
    GPU_UNROLL
    for (int span = 0; span < spans; ++span) {
      const int group = span / Decoder::group_spans;
      const float scale = scale_of(decoder, group) * Decoder::level_size;
      GPU_UNROLL
      for (int index = 0; index < 4; ++index) {
        values[span][index] = scale * static_cast<float>(signed_byte(decoder.levels(span), index));
        if constexpr (Decoder::has_offset) values[span][index] += offset_of(decoder, group);
      }
    }
    return values;
  }

  template <class Element>
  static GPU_FUNCTION void write(Element* first, const Quads& values) {
    GPU_UNROLL
    for (int span = 0; span < spans; ++span) {
      store(first + (span * span_columns), values[span]);
    }
  }
};

}  // namespace shardlm::gpu
