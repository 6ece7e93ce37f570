// TopCandidates as a tournament: lanes, then a block's warps, then a row's blocks.
#include "device/cuda/common.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

// A logit and its id, as one number that is larger for the better candidate. 0 is none.
using Rank = uint64_t;

GPU_FUNCTION Rank rank_of(float logit, int id) {
  constexpr uint32_t sign = 0x80000000U;
  const uint32_t bits = logit == 0 ? 0U : bits_of(logit);
  const uint32_t ordered = (bits & sign) != 0 ? ~bits : bits | sign;
  return (Rank{ordered} << 32) | ~static_cast<uint32_t>(id);
}

GPU_FUNCTION int id_of(Rank rank) {
  return static_cast<int>(~static_cast<uint32_t>(rank));
}

// What a warp or block has found in its part of a row.
struct Shortlist {
  std::array<Rank, max_candidates> ranks;
  float max;
  float sum;  // of exp(logit - shift_for(max))

  // A warp fills the list from its lanes' own candidates. Each lane brings its `best`, and `next`
  // gives the one that follows it.
  template <class Next>
  GPU_FUNCTION void fill(int count, Rank best, Next next) {
    for (int place = 0; place < count; ++place) {
      const auto own_high = static_cast<uint32_t>(best >> 32);
      const uint32_t high = warp_max_bits(own_high);
      const uint32_t low = warp_max_bits(own_high == high ? static_cast<uint32_t>(best) : 0U);
      const Rank winner = (Rank{high} << 32) | low;
      if (lane_index() == 0) {
        ranks[place] = winner;
      }
      if (winner == best && winner != 0 && place + 1 < count) {
        best = next(best);
      }
    }
  }

  GPU_FUNCTION void total(float lane_max, float lane_sum) {
    const float all_max = warp_max(lane_max);
    const float all_sum = warp_sum(lane_sum * expf(lane_max - shift_for(all_max)));
    if (lane_index() == 0) {
      max = all_max;
      sum = all_sum;
    }
  }

  // A warp merges up to 32 lists into this one.
  GPU_FUNCTION void merge(const Shortlist* lists, int list_count, int count) {
    const bool has_list = lane_index() < list_count;
    const Shortlist& own = lists[has_list ? lane_index() : 0];
    total(has_list ? own.max : -infinity, has_list ? own.sum : 0.0F);
    int place = 0;
    fill(count, has_list ? own.ranks[0] : 0, [&](Rank) { return own.ranks[++place]; });
  }
};

// The grid is rows x up to 32 parts.
struct ShortlistKernel {
  static constexpr int warps = 16;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;
  static constexpr int64_t shared_bytes = warps * sizeof(Shortlist);

  TopCandidates top;
  int parts;
  Shortlist* lists;  // [rows, parts]

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto count = static_cast<int>(top.ids.columns);
    const auto best_below = [&](Rank limit) {
      Rank best = 0;
      for_own_logits([&](float logit, int id) {
        const Rank rank = rank_of(logit, id);
        best = rank < limit && rank > best ? rank : best;
      });
      return best;
    };
    float max = -infinity;
    for_own_logits([&](float logit, int) { max = fmaxf(max, logit); });
    float sum = 0;
    for_own_logits([&](float logit, int) { sum += expf(logit - shift_for(max)); });

    auto* by_warp = static_cast<Shortlist*>(shared_memory());
    by_warp[warp_index()].total(max, sum);
    by_warp[warp_index()].fill(count, best_below(~Rank{0}), best_below);
    sync_block();
    if (warp_index() == 0) {
      lists[(block_index().x * parts) + block_index().y].merge(by_warp, warps, count);
    }
  }

 private:
  template <class Visit>
  GPU_FUNCTION void for_own_logits(Visit visit) const {
    constexpr int batch = 5;
    const float* logits = row_of<float>(top.logits, block_index().x);
    const auto vocabulary = static_cast<int>(top.logits.columns);
    const int step = parts * max_threads;
    for (int first = (block_index().y * max_threads) + thread_index(); first < vocabulary;
         first += batch * step) {
      std::array<float, batch> values;
      GPU_UNROLL
      for (int index = 0; index < batch; ++index) {
        values[index] = logits[std::min(first + (index * step), vocabulary - 1)];
      }
      GPU_UNROLL
      for (int index = 0; index < batch; ++index) {
        if (first + (index * step) < vocabulary) {
          visit(values[index], first + (index * step));
        }
      }
    }
  }
};

// A block for each row.
struct FinalistsKernel {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 1;

  TopCandidates top;
  int parts;
  const Shortlist* lists;

  // The result, then a copy of the row's lists, which the merge reads one rank at a time.
  int64_t shared_bytes() const { return (1 + parts) * int64_t{sizeof(Shortlist)}; }

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int row = block_index().x;
    const auto count = static_cast<int>(top.ids.columns);
    auto* result = static_cast<Shortlist*>(shared_memory());
    Shortlist* copies = result + 1;
    for (int item = thread_index(); item < parts * count; item += max_threads) {
      const Shortlist& list = lists[(row * parts) + (item / count)];
      Shortlist& copy = copies[item / count];
      copy.ranks[item % count] = list.ranks[item % count];
      if (item % count == 0) {
        copy.max = list.max;
        copy.sum = list.sum;
      }
    }
    sync_block();
    if (warp_index() == 0) {
      result->merge(copies, parts, count);
    }
    sync_block();
    if (thread_index() < count) {
      const int id = id_of(result->ranks[thread_index()]);
      row_of<int32_t>(top.ids, row)[thread_index()] = id;
      row_of<float>(top.values, row)[thread_index()] = row_of<float>(top.logits, row)[id];
    }
    if (thread_index() == 0) {
      *row_of<float>(top.log_sums, row) = shift_for(result->max) + logf(result->sum);
    }
  }
};

void enqueue(Workspace& workspace, const TopCandidates& kernel) {
  if (kernel.ids.empty()) return;
  const int64_t rows = kernel.logits.rows;
  const auto parts = static_cast<int>(std::min<int64_t>(
      divide_up(kernel.logits.columns, 4 * ShortlistKernel::max_threads), warp_lanes));
  auto* lists = reinterpret_cast<Shortlist*>(workspace.scratch(rows * parts * sizeof(Shortlist)));
  launch(workspace.stream(),
         {.x = rows,
          .y = parts,
          .threads = ShortlistKernel::max_threads,
          .shared_bytes = ShortlistKernel::shared_bytes},
         ShortlistKernel{kernel, parts, lists});
  const FinalistsKernel finalists{kernel, parts, lists};
  launch(workspace.stream(),
         {.x = rows,
          .threads = FinalistsKernel::max_threads,
          .shared_bytes = finalists.shared_bytes()},
         finalists);
}

}  // namespace shardlm::gpu
