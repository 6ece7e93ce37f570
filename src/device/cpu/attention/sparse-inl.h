// Sparse attention far into a sequence. A token's groups are copied side by side, a segment at a
// time, and it attends to those as to a short sequence. So its work does not grow with its
// position, and its result does not depend on any other token's choice.
#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <tuple>

#include "device/cpu/attention/paged-inl.h"
#include "device/cpu/attention/waves.h"
#include "device/cpu/kernel_context.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t segment_pages = segment_tokens / page_tokens;
// So many positions fill whole lines of values, in a cache of any type.
constexpr int64_t line_positions = per_lane<uint8_t>;

// Copies what a block's token sees, in pieces of `Count` positions: 1 or line_positions.
template <int64_t Count, class Element>
class SeenPositions {
 public:
  SeenPositions(const Attention& kernel, const QueryBlock& block)
      : kernel_(kernel), block_(block), width_(kernel.cache.shape.padded_head_dim()) {}

  // `seen` counts only such positions, and starts a page's worth of them.
  void copy(Range seen, const KvPages& target) const {
    Pieces pieces = find_pieces(seen.begin);
    for (int64_t page = 0; page * page_tokens < seen.size(); ++page) {
      const Pieces next = find_pieces(seen.begin + ((page + 1) * page_tokens));
      const PageHead<Element> head(target, page, 0);
      copy_keys(pieces, next, head.keys);
      copy_values(pieces, next, head.values);
      if constexpr (has_bytes) copy_scales(pieces, head.scales());
      pieces = next;
    }
  }

 private:
  static constexpr bool has_bytes = std::is_same_v<Element, uint8_t>;
  static constexpr int64_t line_elements = strip_rows * per_lane<Element>;

  struct Piece {
    const Element* keys;
    const Element* values;
    const float* scales;
  };
  using Pieces = std::array<Piece, page_tokens / Count>;

  static int64_t value_offset(int64_t place) {
    return strip_offset<Element>(0, has_bytes ? byte_place(place) : place, page_tokens);
  }

  // The last one stands in for those past the end, whose values meet a weight of zero.
  Pieces find_pieces(int64_t first) const {
    const int64_t size = kernel_.sparsity.group_tokens;
    const int shift = std::countr_zero<uint64_t>(size);
    const int32_t* groups = kernel_.sparsity.groups.row<int32_t>(block_.run.first_token);
    const int32_t* pages = kernel_.batch.pages.row<int32_t>(0) + block_.run.first_page;
    Pieces pieces;
    for (Piece& piece : pieces) {
      const int64_t index = std::min(first, block_.run.position / Count * Count);
      const int64_t position = (groups[index >> shift] * size) + (index & (size - 1));
      const int64_t place = position % page_tokens;
      const PageHead<Element> head(kernel_.cache, pages[position / page_tokens], block_.kv_head);
      piece = {head.keys + strip_offset<Element>(place, 0, width_),
               head.values + value_offset(place), has_bytes ? head.scales() + place : nullptr};
      first += Count;
    }
    return pieces;
  }

  // These two write each line whole, and meanwhile fetch what the next page needs.
  void copy_keys(const Pieces& pieces, const Pieces& next, Element* target) const {
    constexpr int64_t strip_pieces = strip_rows / Count;
    const int64_t strip_elements = width_ * strip_rows;
    for (size_t first = 0; first < pieces.size(); first += strip_pieces) {
      const Element* sources[strip_pieces];
      const Element* later[strip_pieces];
      for (int64_t piece = 0; piece < strip_pieces; ++piece) {
        sources[piece] = pieces[first + piece].keys;
        later[piece] = next[first + piece].keys;
      }
      for (int64_t line = 0; line < strip_elements; line += line_elements) {
#pragma GCC unroll 4
        for (int64_t piece = 0; piece < strip_pieces; ++piece) {
          fetch_line(reinterpret_cast<const std::byte*>(later[piece] + line));
          hwy::CopyBytes<Count * lane_bytes>(sources[piece] + line, target);
          target += Count * per_lane<Element>;
        }
      }
    }
  }

  void copy_values(const Pieces& pieces, const Pieces& next, Element* target) const {
    const int64_t end = width_ * page_tokens;
    for (int64_t strip = 0; strip < end; strip += strip_rows * page_tokens) {
      for (int64_t piece = 0; piece < std::ssize(pieces); ++piece) {
        const Element* source = pieces[piece].values + strip;
        Element* copied = target + strip + value_offset(piece * Count);
        for (int64_t line = 0; line < Count * strip_rows; line += line_elements) {
          fetch_line(reinterpret_cast<const std::byte*>(next[piece].values + strip + line));
          if constexpr (Count == 1) {
            for (int64_t lane = 0; lane < line_elements; lane += per_lane<Element>) {
              copied[lane] = source[lane];
            }
          } else {
            hwy::CopyBytes<line_bytes>(source + line, copied + line);
          }
        }
      }
    }
  }

  static void copy_scales(const Pieces& pieces, float* target) {
    for (const Piece& piece : pieces) {
      std::copy_n(piece.scales, Count, target);
      std::copy_n(piece.scales + page_tokens, Count, target + page_tokens);
      target += Count;
    }
  }

  const Attention& kernel_;
  const QueryBlock& block_;
  int64_t width_;
};

// The block's position counts only what its token sees.
void attend_to_copied_segment(const Attention& kernel, QueryBlock block, int64_t segment,
                              std::byte* scratch, float* partials) {
  const Range seen = block_of({0, block.run.position + 1}, segment_tokens, segment);
  std::array<int32_t, segment_pages> pages{0, 1, 2, 3};
  Attention copied = kernel;
  copied.batch.pages = Tensor::dense(pages.data(), DType::i32, 1, segment_pages);
  copied.sparsity = {};
  copied.cache.shape.heads = 1;
  copied.cache.data = scratch;
  with_products_for(kernel.cache.shape.dtype, [&]<class Products>() HWY_ATTR {
    using Element = Products::Element;
    if (kernel.sparsity.group_tokens % line_positions == 0) {
      SeenPositions<line_positions, Element>(kernel, block).copy(seen, copied.cache);
    } else {
      SeenPositions<1, Element>(kernel, block).copy(seen, copied.cache);
    }
  });
  block.run.position = static_cast<int32_t>(seen.size() - 1);
  block.run.first_page = 0;
  block.kv_head = 0;
  attend_to_segment(copied, block, 0, partials);
}

void attend_to_chosen_groups(const Attention& kernel, KernelContext& context) {
  const Sparsity& sparsity = kernel.sparsity;
  AttentionTasks& tasks = context.attention_tasks();
  for_each_wave(kernel.batch, first_copying_position(sparsity), [&](std::span<Run> wave) {
    for (Run& run : wave) {
      run.position = static_cast<int32_t>(sparsity.count_seen(run.position) - 1);
    }
    Attention shortened = kernel;
    shortened.sparsity = {};
    shortened.batch.runs =
        Tensor::dense(wave.data(), DType::i32, std::ssize(wave), kernel.batch.runs.columns);
    tasks.list_blocks(shortened, max_block_queries);
    const int64_t partials_bytes = tasks.list_segments(shortened) * size_of(DType::f32);
    auto* partials = reinterpret_cast<float*>(context.shared_scratch(partials_bytes));
    // Neighbouring tokens draw a segment from about the same pages, which a core then has at hand.
    std::ranges::sort(tasks.segments, {}, [](const AttentionTasks::Segment& task) {
      return std::tuple(task.block->kv_head, task.segment, task.offset);
    });
    context.for_each_with_bytes(
        std::ssize(tasks.segments), segment_pages * kernel.cache.shape.head_bytes(),
        [&](int64_t index, std::byte* scratch) {
          const auto& [block, segment, offset] = tasks.segments[index];
          attend_to_copied_segment(kernel, *block, segment, scratch, partials + offset);
        });
    context.team().for_each(std::ssize(tasks.blocks), [&](int64_t index) {
      combine_partials(kernel, tasks.blocks[index], partials + tasks.block_offsets[index]);
    });
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
