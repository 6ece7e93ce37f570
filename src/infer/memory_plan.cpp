#include "infer/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "infer/workspace.h"

namespace shardlm {
namespace {

// For loading, and for the threads' stacks.
constexpr int64_t host_allowance_bytes = 16 * mebibyte;
// What a GPU's libraries take for themselves once they run.
constexpr int64_t gpu_allowance_bytes = 512 * mebibyte;

RankMemory sum_of(const std::vector<RankMemory>& ranks) {
  RankMemory sum;
  for (const RankMemory& rank : ranks) {
    sum.weights_bytes += rank.weights_bytes;
    sum.working_bytes += rank.working_bytes;
    sum.kv_page_bytes += rank.kv_page_bytes;
  }
  return sum;
}

std::string what_would_fit(const NeedsByFormat& needs_in, int64_t available_bytes,
                           WeightFormat format, int64_t least_pages) {
  const std::vector<RankMemory> ranks = needs_in(format);
  const RankMemory needs = sum_of(ranks);
  const int64_t room_bytes = available_bytes - needs.working_bytes;
  if (needs.kv_page_bytes > 0 && room_bytes - needs.weights_bytes >= needs.kv_page_bytes) {
    return fmt::format("Up to {} tokens, prompts and replies together, would fit",
                       (room_bytes - needs.weights_bytes) / needs.kv_page_bytes * page_tokens);
  }
  const int64_t stored_bytes = needs.total_bytes(least_pages) - needs.working_bytes;
  if (stored_bytes + (needs.working_bytes / std::ssize(ranks)) <= available_bytes) {
    return "It would fit on fewer ranks, since each has working memory of its own";
  }
  WeightFormat smallest = format;
  for (const WeightFormat other : {WeightFormat::bf16, WeightFormat::q8, WeightFormat::q4}) {
    if (code_bits(other) >= code_bits(format)) continue;
    if (sum_of(needs_in(other)).total_bytes(least_pages) <= available_bytes) {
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

RankMemory plan_rank_memory(const ModelSpec& spec, const WeightLayout& weights, StepLimits limits,
                            bool on_host) {
  const Activations activations = lay_out_activations(spec, weights, limits);
  // A kernel's scratch is about an f32 copy of its input.
  const int64_t scratch_bytes =
      limits.tokens * std::max(spec.hidden, activations.gathered.columns) * size_of(DType::f32);
  return {.weights_bytes = weights.bytes,
          .working_bytes = activations.bytes + scratch_bytes +
                           (on_host ? host_allowance_bytes : gpu_allowance_bytes),
          .kv_page_bytes = lay_out_kv_cache(weights, 1).bytes};
}

int64_t fit_kv_pages(const NeedsByFormat& needs_in, const MemoryBudget& budget, WeightFormat format,
                     KvDemand demand) {
  const RankMemory needs = sum_of(needs_in(format));
  const int64_t least_pages = divide_up(demand.least_tokens, page_tokens);
  if (needs.total_bytes(least_pages) > budget.available_bytes) {
    throw InputError(
        "not enough memory: the model needs {} MiB ({} for {} weights, {} to work in, {} for the "
        "KV cache), but {} allows {} MiB more. {}",
        divide_up(needs.total_bytes(least_pages), mebibyte),
        divide_up(needs.weights_bytes, mebibyte), name_of(format),
        divide_up(needs.working_bytes, mebibyte),
        divide_up(least_pages * needs.kv_page_bytes, mebibyte), budget.limited_by,
        std::max<int64_t>(0, budget.available_bytes) / mebibyte,
        what_would_fit(needs_in, budget.available_bytes, format, least_pages));
  }
  const int64_t wanted = std::max(least_pages, demand.most_pages);
  if (needs.kv_page_bytes == 0) return wanted;
  // Beyond what is a must, leave a tenth for whatever else runs here.
  const int64_t spare_bytes = (budget.available_bytes - needs.total_bytes(0)) / 10 * 9;
  return std::clamp(spare_bytes / needs.kv_page_bytes, least_pages, wanted);
}

}  // namespace shardlm
