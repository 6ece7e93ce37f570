// Chooses each token's experts, and lists the choices by expert. A choice's place in the list is
// found by counting those before it, so no order is left to chance.
#include "device/cuda/activation/functions.h"
#include "device/cuda/launchers.h"
#include "device/cuda/team.h"

namespace shardlm::gpu {

// Each token's choices, one token after another.
struct ChoicesByToken {
  int32_t* experts;
  float* weights;

  // In whole chunks, as the compiler may read the last few numbers with one load.
  static constexpr int64_t bytes(int64_t count) { return round_up(8 * count, sizeof(Chunk)); }
  static GPU_FUNCTION ChoicesByToken in(void* memory, int count) {
    return {static_cast<int32_t*>(memory), static_cast<float*>(memory) + count};
  }
};

struct Routing {
  Route job;
  // A token's choices, and the step's.
  int each;
  int count;

  // The whole warp calls it.
  GPU_FUNCTION void choose(int token, const ChoicesByToken& target) const {
    const float* scores = row_of<float>(job.scores, token);
    const auto routed = static_cast<int>(job.scores.columns - job.shared);
    const auto chosen = static_cast<int>(job.chosen);
    int32_t* experts = target.experts + (token * each);
    uint64_t rank = ~uint64_t{0};
    for (int place = 0; place < chosen; ++place) {
      rank = best_below(rank, scores, routed);
      if (lane_index() == 0) experts[place] = static_cast<int32_t>(~static_cast<uint32_t>(rank));
    }
    sync_warp();

    const float highest = scores[experts[0]];
    float sum = 0;
    for (int expert = lane_index(); expert < routed; expert += warp_lanes) {
      const float score = scores[expert];
      // Otherwise a score that is not a number would pass unseen, if it is not chosen.
      const bool is_nan = (bits_of(score) << 1) > (bits_of(infinity) << 1);
      if (!job.normalizes || is_nan || rank_of(score, expert) >= rank) sum += expf(score - highest);
    }
    sum = warp_sum(sum);
    for (int place = lane_index(); place < each; place += warp_lanes) {
      if (place >= chosen) experts[place] = routed + place - chosen;
      const float score = scores[experts[place]];
      target.weights[(token * each) + place] =
          place < chosen ? expf(score - highest) / sum : sigmoid(score);
    }
  }

  GPU_FUNCTION void list(int place, int token, float weight) const {
    row_of<int32_t>(job.choices.tokens, 0)[place] = token;
    row_of<float>(job.choices.weights, 0)[place] = weight;
  }

 private:
  // Higher for a higher score, and then for a lower expert. Any bits have a rank.
  static GPU_FUNCTION uint64_t rank_of(float score, int expert) {
    constexpr uint32_t sign = 1U << 31;
    const uint32_t bits = score == 0 ? 0 : bits_of(score);
    const uint32_t ordered = (bits & sign) != 0 ? ~bits : bits | sign;
    return (uint64_t{ordered} << 32) | ~static_cast<uint32_t>(expert);
  }

  static GPU_FUNCTION uint64_t best_below(uint64_t limit, const float* scores, int experts) {
    uint64_t best = 0;
    for (int expert = lane_index(); expert < experts; expert += warp_lanes) {
      const uint64_t rank = rank_of(scores[expert], expert);
      if (rank < limit && rank > best) best = rank;
    }
    const uint32_t high = warp_max_bits(static_cast<uint32_t>(best >> 32));
    const uint32_t low = warp_max_bits(best >> 32 == high ? static_cast<uint32_t>(best) : 0);
    return (uint64_t{high} << 32) | low;
  }
};

// All of Route in one block, for few choices.
struct RouteFewKernel : Routing {
  static constexpr int max_threads = 512;
  static constexpr int min_resident_blocks = 1;
  static constexpr int most_choices = 256;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto choices = ChoicesByToken::in(shared_memory(), count);
    for (int token = warp_index(); token < job.scores.rows; token += block_threads() / warp_lanes) {
      choose(token, choices);
    }
    sync_block();
    // An item is a choice, or after those a bound.
    for (int item = thread_index(); item <= count + job.scores.columns; item += block_threads()) {
      const bool is_choice = item < count;
      const int expert = is_choice ? choices.experts[item] : item - count;
      const int earlier = is_choice ? item : 0;
      int place = 0;
      for (int other = 0; other < count; ++other) {
        place += choices.experts[other] < expert + (other < earlier ? 1 : 0) ? 1 : 0;
      }
      if (is_choice) {
        list(place, item / each, choices.weights[item]);
      } else {
        row_of<int32_t>(job.choices.bounds, 0)[expert] = place;
      }
    }
  }
};

// A warp for each token.
struct ChooseKernel : Routing {
  static constexpr int warps = 4;
  static constexpr int max_threads = warps * warp_lanes;
  static constexpr int min_resident_blocks = 1;

  std::byte* scratch;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int token = (block_index().x * warps) + warp_index();
    if (token < job.scores.rows) choose(token, ChoicesByToken::in(scratch, count));
  }
};

// A block for each expert, in which each thread looks through some consecutive choices.
struct ListChoicesKernel : Routing {
  static constexpr int max_threads = 1024;
  static constexpr int min_resident_blocks = 1;

  std::byte* scratch;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto choices = ChoicesByToken::in(scratch, count);
    const int expert = block_index().x;
    // Odd, so that a warp's loads fall in different banks of the cache.
    const int share = ((count + block_threads() - 1) / block_threads()) | 1;
    const int first = thread_index() * share;
    const int end = std::min(first + share, count);
    int lower = 0;
    int own = 0;
    for (int index = first; index < end; ++index) {
      lower += choices.experts[index] < expert ? 1 : 0;
      own += choices.experts[index] == expert ? 1 : 0;
    }
    const int bound = count_in_block(lower, 0).total;
    const auto [before, total] = count_in_block(own, 1);
    int32_t* bounds = row_of<int32_t>(job.choices.bounds, 0);
    if (thread_index() == 0) bounds[expert + 1] = bound + total;
    if (thread_index() == 0 && expert == 0) bounds[0] = 0;
    int place = bound + before;
    for (int index = first; index < end && own > 0; ++index) {
      if (choices.experts[index] == expert) list(place++, index / each, choices.weights[index]);
    }
  }
};

void enqueue(Workspace& workspace, const Route& kernel) {
  Stream& stream = workspace.stream();
  const int64_t tokens = kernel.scores.rows;
  const int64_t experts = kernel.scores.columns;
  const int64_t each = kernel.chosen + kernel.shared;
  const Routing routing{kernel, static_cast<int>(each), static_cast<int>(tokens * each)};
  const int64_t bytes = ChoicesByToken::bytes(routing.count);
  if (routing.count <= RouteFewKernel::most_choices) {
    const int64_t busy = std::max(tokens * warp_lanes, routing.count + experts + 1);
    launch(stream,
           {.threads = threads_for(busy, 1, RouteFewKernel::max_threads), .shared_bytes = bytes},
           RouteFewKernel{routing});
    return;
  }
  std::byte* scratch = workspace.scratch(bytes);
  launch(stream,
         {.x = divide_up(tokens, ChooseKernel::warps), .threads = ChooseKernel::max_threads},
         ChooseKernel{routing, scratch});
  launch(stream, team_grid(experts, threads_for(routing.count, 16, ListChoicesKernel::max_threads)),
         ListChoicesKernel{routing, scratch});
}

}  // namespace shardlm::gpu
