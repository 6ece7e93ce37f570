#include "infer/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "infer/cache/kv_cache.h"
#include "infer/calibration.h"
#include "infer/step/workspace.h"

namespace shardlm {
namespace {

// For loading, and for the threads' stacks.
constexpr int64_t host_allowance_bytes = 16 * mebibyte;
// What a GPU's libraries take for themselves once they run.
constexpr int64_t gpu_allowance_bytes = 512 * mebibyte;

RankMemory sum_of(const std::vector<RankMemory>& ranks) {
  RankMemory sum;
  for (const RankMemory& rank : ranks) {
    sum += rank;
  }
  return sum;
}

// The largest of `counts` that fits, or else the first. A smaller one never fits worse.
int64_t most_that_fit(Range counts, const std::function<bool(int64_t)>& fits) {
  while (counts.size() > 1) {
    const int64_t middle = counts.begin + (counts.size() / 2);
    (fits(middle) ? counts.begin : counts.end) = middle;
  }
  return counts.begin;
}

// From `least` to `most`, as many as `bytes` pay for.
int64_t affordable(int64_t bytes, int64_t each_bytes, int64_t least, int64_t most) {
  return each_bytes == 0 ? most : std::clamp(bytes / each_bytes, least, most);
}

std::string what_would_fit(const NeedsByFormat& needs_in, int64_t available_bytes,
                           WeightFormat format, const CacheRange& range) {
  const CacheSize least = range.smallest();
  const std::vector<RankMemory> ranks = needs_in(format);
  const RankMemory needs = sum_of(ranks);
  const int64_t room_bytes = available_bytes - needs.working_bytes;
  const int64_t pages = most_that_fit({0, least.pages}, [&](int64_t count) {
    return needs.total_bytes(range.with_pages(count)) <= available_bytes;
  });
  if (pages > 0) {
    return fmt::format("Up to {} tokens, prompts and replies together, would fit",
                       pages * page_tokens);
  }
  const int64_t stored_bytes = needs.total_bytes(least) - needs.working_bytes;
  if (stored_bytes + (needs.working_bytes / std::ssize(ranks)) <= available_bytes) {
    return "It would fit on fewer ranks, since each has working memory of its own";
  }
  WeightFormat smallest = format;
  for (const WeightFormat other : model_formats) {
    if (code_bits(other) >= code_bits(format)) continue;
    if (sum_of(needs_in(other)).total_bytes(least) <= available_bytes) {
      return fmt::format("It would fit with --weights {}", name_of(other));
    }
    smallest = other;
  }
  const MatrixShape sample{.outputs = 1024, .columns = 1024, .format = smallest};
  const int64_t millions =
      room_bytes / sample.bytes() * sample.outputs * sample.columns / 1'000'000;
  if (millions < 1) return "No model would fit; free some memory, or use fewer ranks";
  return fmt::format(
      "A model of up to about {} million parameters would fit in {}; for this one, spread the "
      "ranks over more machines",
      millions, name_of(smallest));
}

}  // namespace

CacheCost& CacheCost::operator+=(const CacheCost& other) {
  page_bytes += other.page_bytes;
  window_page_bytes += other.window_page_bytes;
  state_bytes += other.state_bytes;
  return *this;
}

RankMemory& RankMemory::operator+=(const RankMemory& other) {
  weights_bytes += other.weights_bytes;
  working_bytes += other.working_bytes;
  cache += other.cache;
  return *this;
}

CacheCost cache_cost(const WeightLayout& weights) {
  return {lay_out_kv_cache(weights, {.pages = 1}).bytes,
          lay_out_kv_cache(weights, {.window_pages = 1}).bytes,
          lay_out_kv_cache(weights, {.states = 1}).bytes};
}

RankMemory plan_rank_memory(const ModelSpec& spec, const WeightLayout& weights, StepLimits limits,
                            bool on_host) {
  const Activations activations = lay_out_activations(spec, weights, limits);
  // A kernel's scratch is about an f32 copy of its input.
  const int64_t scratch_bytes =
      std::max(limits.tokens * spec.residual_columns(), activations.footprint.largest_operand) *
      size_of(DType::f32);
  int64_t peak_bytes = activations.bytes + scratch_bytes;
  if (on_host && has_column_scales(weights.format)) {
    peak_bytes = std::max(peak_bytes, calibration_bytes(spec, weights));
  }
  return {.weights_bytes = weights.bytes,
          .working_bytes = peak_bytes + (on_host ? host_allowance_bytes : gpu_allowance_bytes),
          .cache = cache_cost(weights)};
}

CacheSize largest_cache(CacheCost cost, const CacheRange& range, int64_t bytes) {
  // With `share_bytes` for the windows, and as many for the states.
  const auto size_with = [&](int64_t pages, int64_t share_bytes) {
    const CacheSize least = range.with_pages(pages);
    return CacheSize{pages,
                     affordable(share_bytes, cost.window_page_bytes, least.window_pages,
                                std::min(pages, range.most.window_pages)),
                     affordable(share_bytes, cost.state_bytes, least.states, range.most.states)};
  };
  const int64_t pages =
      most_that_fit({range.least.pages, range.most.pages + 1}, [&](int64_t count) {
        return cost.bytes(size_with(count, count * cost.page_bytes)) <= bytes;
      });
  const int64_t share_bytes = most_that_fit(
      {0, bytes + 1}, [&](int64_t share) { return cost.bytes(size_with(pages, share)) <= bytes; });
  return size_with(pages, share_bytes);
}

CacheSize fit_cache(const NeedsByFormat& needs_in, const MemoryBudget& budget, WeightFormat format,
                    const CacheRange& range) {
  const RankMemory needs = sum_of(needs_in(format));
  const CacheSize least = range.smallest();
  if (needs.total_bytes(least) > budget.available_bytes) {
    throw InputError(
        "not enough memory: the model needs {} MiB ({} for {} weights, {} to work in, {} for the "
        "KV cache), but {} allows {} MiB more. {}",
        divide_up(needs.total_bytes(least), mebibyte), divide_up(needs.weights_bytes, mebibyte),
        name_of(format), divide_up(needs.working_bytes, mebibyte),
        divide_up(needs.cache.bytes(least), mebibyte), budget.limited_by,
        std::max<int64_t>(0, budget.available_bytes) / mebibyte,
        what_would_fit(needs_in, budget.available_bytes, format, range));
  }
  // Beyond what is a must, leave a tenth for whatever else runs here.
  const int64_t spare_bytes = (budget.available_bytes - needs.total_bytes({})) / 10 * 9;
  return largest_cache(needs.cache, range, spare_bytes);
}

}  // namespace shardlm
