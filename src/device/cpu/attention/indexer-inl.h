// ChooseGroups. A page has its groups' keys in strips, so scoring is the product that attention
// uses, and a score depends on nothing but its token and its group.
#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "device/cpu/attention/waves.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/matmul/product-inl.h"
#include "device/cpu/norm/standardize-inl.h"
#include "device/cpu/rope/rope-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Of scores that are not negative. It is built bit by bit, as such floats order like their bits.
// `scores` ends with a whole vector.
float nth_highest(std::span<const float> scores, int64_t nth) {
  uint32_t bits = 0;
  for (uint32_t bit = 1U << 30; bit != 0; bit >>= 1) {
    const Integers least = hn::Set(integers, static_cast<int32_t>(bits | bit));
    Integers misses = hn::Zero(integers);
    for (size_t index = 0; index < scores.size(); index += lanes) {
      const auto is_lower = hn::Lt(hn::BitCast(integers, load(&scores[index])), least);
      misses = hn::Sub(misses, hn::VecFromMask(integers, is_lower));
    }
    if (std::ssize(scores) - hn::ReduceSum(integers, misses) >= nth) bits |= bit;
  }
  return std::bit_cast<float>(bits);
}

// `scores` has room for a whole last vector.
void choose_highest(float* scores, int64_t groups, std::span<int32_t> chosen) {
  const std::span padded(scores, round_up(groups, lanes));
  std::ranges::fill(padded.subspan(groups), 0.0F);
  const float edge = nth_highest(padded, std::ssize(chosen));
  int64_t ties = std::ssize(chosen) -
                 std::ranges::count_if(padded, [edge](float score) { return score > edge; });
  auto next = chosen.begin();
  for (int32_t group = 0; next != chosen.end(); ++group) {
    if (scores[group] > edge || (scores[group] == edge && ties-- > 0)) *next++ = group;
  }
}

template <class Element>
class GroupChooser {
 public:
  GroupChooser(const ChooseGroups& kernel, KernelContext& context)
      : kernel_(kernel),
        context_(context),
        shape_(kernel.cache.shape),
        heads_(kernel.query_heads()),
        width_(shape_.padded_head_dim()) {}

  void run() {
    const std::span runs(kernel_.batch.runs.row<Run>(0), kernel_.batch.runs.rows);
    const auto store_if_last = [&](int64_t token) {
      const Run& run = std::ranges::upper_bound(runs, token, {}, &Run::first_token)[-1];
      const int64_t offset = token - run.first_token;
      const int64_t end = run.position + offset + 1;
      if (offset + 1 == run.tokens || end % shape_.group_tokens == 0) store_group(run, end);
    };
    context_.for_each_row(kernel_.heads, store_if_last, tokens_per_task);
    for_each_wave(kernel_.batch, kernel_.choice().first_sparse(),
                  [&](std::span<Run> wave) { choose(wave); });
  }

 private:
  // About worth waking a thread for.
  static constexpr int64_t task_pages = 32;

  Element* page_of(const Run& run, int64_t number) const {
    const int32_t page = kernel_.batch.pages.row<int32_t>(0)[run.first_page + number];
    return reinterpret_cast<Element*>(kernel_.cache.data + (page * shape_.page_bytes()));
  }

  int64_t complete_groups(const Run& token) const {
    return (token.position + 1) / shape_.group_tokens;
  }

  // With zeros up to the padded width.
  template <class Target>
  void copy_head(Row source, Target* target) const {
    for (int64_t index = 0; index < width_; index += lanes) {
      store(source.get(index, std::max<int64_t>(0, shape_.head_dim - index)), target + index);
    }
  }

  void normalize_and_rotate(const Norm& norm, const float* rotation, float* head) const {
    const Standardizer standardize = standardizer_of(norm, head, shape_.head_dim);
    const Row weight(norm.weight, 0);
    for (int64_t index = 0; index < shape_.head_dim; index += lanes) {
      const int64_t left = shape_.head_dim - index;
      const Vector gain = hn::Add(weight.get(index, left), splat(norm.weight_offset));
      store(hn::Mul(standardize(load(head + index)), gain), head + index, left);
    }
    rotate(rotation, kernel_.frequencies.columns, 1, head);
  }

  // Takes in what the run has of the group that reaches up to `end`.
  void store_group(const Run& run, int64_t end) const {
    const int64_t size = shape_.group_tokens;
    const int64_t first = (end - 1) / size * size;
    const int64_t group = first % page_tokens / size;
    Element* page = page_of(run, first / page_tokens);
    Element* kept = page + ((shape_.group_rows() + (group * (size - 1))) * width_);
    Element last[max_head_dim];
    const auto raw_key = [&](int64_t member) {
      return member + 1 == size ? last : kept + (member * width_);
    };
    for (int64_t position = std::max<int64_t>(first, run.position); position < end; ++position) {
      const int64_t token = run.first_token + position - run.position;
      copy_head({kernel_.heads, token, heads_ * shape_.head_dim}, raw_key(position - first));
    }
    if (end - first < size) return;

    float key[max_head_dim];
    for (int64_t index = 0; index < width_; index += lanes) {
      Vector sum = splat(0);
      for (int64_t member = 0; member < size; ++member) {
        sum = hn::Add(sum, load(raw_key(member) + index));
      }
      store(hn::Mul(sum, splat(1 / static_cast<float>(size))), key + index);
    }
    float rotation[max_head_dim];
    fill_angles(kernel_.frequencies, kernel_.rope_scale, first, rotation);
    normalize_and_rotate(kernel_.key_norm, rotation, key);
    for (int64_t index = 0; index < width_; index += lanes) {
      store(load(key + index), last + index);
    }
    Element* lane = page + strip_offset<Element>(group, 0, width_);
    for (int64_t index = 0; index < width_; index += per_lane<Element>) {
      hwy::CopyBytes<lane_bytes>(last + index, lane + (index * strip_rows));
    }
  }

  void prepare_queries(const Run& token, Operand<Element>* queries) const {
    float rotation[max_head_dim];
    fill_angles(kernel_.frequencies, kernel_.rope_scale, token.position, rotation);
    for (int64_t head = 0; head < heads_; ++head, queries += width_) {
      float query[max_head_dim];
      copy_head({kernel_.heads, token.first_token, head * shape_.head_dim}, query);
      normalize_and_rotate(kernel_.query_norm, rotation, query);
      for (int64_t index = 0; index < width_; index += lanes) {
        store(load(query + index), queries + index);
      }
    }
  }

  // For tokens of one sequence. It also scores what follows their groups in a page, which may be
  // anything.
  void score(std::span<const Run> tokens, const Operand<Element>* queries, Range pages,
             const Tensor& scores, float* dots) const {
    const int64_t groups = shape_.page_groups();
    const int64_t stride = shape_.group_rows();
    const int64_t rows = std::ssize(tokens) * heads_;
    const int64_t bytes = stride * width_ * sizeof(Element);
    for (int64_t page = pages.begin; page < pages.end; ++page) {
      const auto* next = page_of(tokens.front(), std::min(page + 1, pages.end - 1));
      Lookahead ahead = Lookahead::in_order(reinterpret_cast<const std::byte*>(next), bytes,
                                            divide_up(bytes, panel_strips * line_bytes));
      multiply(Product<Element>{queries, width_, page_of(tokens.front(), page), width_, width_,
                                dots, stride, false, &ahead},
               rows, stride / strip_rows);
      for (int64_t token = 0; token < std::ssize(tokens); ++token) {
        for (int64_t group = 0; group < groups; group += lanes) {
          Vector sum = splat(0);
          for (int64_t head = 0; head < heads_; ++head) {
            const Vector dot = load(dots + (((token * heads_) + head) * stride) + group);
            // NaN counts as zero too, so scores always have an order.
            sum = hn::Add(sum, hn::IfThenElseZero(hn::Gt(dot, splat(0)), dot));
          }
          store(sum, scores.row<float>(token) + (page * groups) + group, groups - group);
        }
      }
    }
  }

  void choose(std::span<const Run> wave) {
    const int64_t tokens = std::ssize(wave);
    const auto pages_of = [&](const Run& token) {
      return divide_up(complete_groups(token), shape_.page_groups());
    };
    const int64_t most_pages = pages_of(std::ranges::max(wave, {}, &Run::position));
    const int64_t stride = round_up(most_pages * shape_.page_groups(), strip_rows);
    const int64_t score_bytes = tokens * stride * sizeof(float);
    const int64_t token_operands = heads_ * width_;
    // Doubling as the context grows, so that few steps allocate.
    std::byte* memory = context_.shared_scratch(std::bit_ceil<uint64_t>(
        score_bytes + (tokens * token_operands * sizeof(Operand<Element>))));
    const Tensor scores = Tensor::dense(memory, DType::f32, tokens, stride);
    auto* queries = reinterpret_cast<Operand<Element>*>(memory + score_bytes);

    ThreadTeam& team = context_.team();
    team.for_each(tokens, [&](int64_t token) {
      prepare_queries(wave[token], queries + (token * token_operands));
    });

    // A sequence's tokens read its keys together.
    std::array<Range, wave_tokens> sequences;
    int64_t count = 0;
    for (int64_t token = 0; token < tokens; ++token) {
      if (token == 0 || wave[token].first_page != wave[token - 1].first_page) {
        sequences[count++].begin = token;
      }
      sequences[count - 1].end = token + 1;
    }
    context_.for_each_with_bytes(
        count * divide_up(most_pages, task_pages),
        tokens * heads_ * shape_.group_rows() * sizeof(float), [&](int64_t task, std::byte* dots) {
          const Range own = sequences[task % count];
          score(wave.subspan(own.begin, own.size()), queries + (own.begin * token_operands),
                block_of({0, pages_of(wave[own.end - 1])}, task_pages, task / count),
                scores.slice_rows(own), reinterpret_cast<float*>(dots));
        });

    team.for_each(tokens, [&](int64_t token) {
      const std::span row(kernel_.output.row<int32_t>(wave[token].first_token),
                          kernel_.output.columns);
      const int64_t groups = complete_groups(wave[token]);
      choose_highest(scores.row<float>(token), groups, row.first(row.size() - 1));
      row.back() = static_cast<int32_t>(groups);
    });
  }

  const ChooseGroups& kernel_;
  KernelContext& context_;
  IndexShape shape_;
  int64_t heads_;
  int64_t width_;
};

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
