// The end of ExpertsDown: each token adds up its choices' products, in the order of their experts.
#pragma once

#include "device/cuda/experts/find_choice.h"
#include "device/cuda/team.h"

namespace shardlm::gpu {

// The grid's x is the token, and its y runs over the columns.
struct CombineKernel {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 4;
  static constexpr int block_outputs = 4 * max_threads;

  struct Listed {
    int row;
    float weight;
  };

  Choices choices;
  Tensor products;  // a row for each choice, padded to whole Quads
  Tensor output;

  Grid grid() const {
    return {.x = output.rows,
            .y = divide_up(output.columns, block_outputs),
            .threads = max_threads,
            .shared_bytes = Team::shared_bytes + (experts() * int64_t{sizeof(Listed)})};
  }

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int token = block_index().x;
    const int first = (block_index().y * block_outputs) + (4 * thread_index());
    auto* listed =
        reinterpret_cast<Listed*>(static_cast<std::byte*>(shared_memory()) + Team::shared_bytes);
    const int count = list_choices(token, listed);
    if (count == 0 || first >= output.columns) return;
    Quad totals{};
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      if (first + index < output.columns) totals[index] = load(output, token, first + index);
    }
    for (int choice = 0; choice < count; ++choice) {
      const Quad values = load_quad(row_of<float>(products, listed[choice].row) + first);
      GPU_UNROLL
      for (int index = 0; index < 4; ++index) {
        totals[index] = fmaf(listed[choice].weight, values[index], totals[index]);
      }
    }
    GPU_UNROLL
    for (int index = 0; index < 4; ++index) {
      if (first + index < output.columns) store(output, token, first + index, totals[index]);
    }
  }

 private:
  constexpr int experts() const { return static_cast<int>(choices.bounds.columns) - 1; }

  GPU_FUNCTION int list_choices(int token, Listed* listed) const {
    const int origin = row_of<int32_t>(choices.bounds, 0)[0];
    int count = 0;
    for (int first = 0; first < experts(); first += max_threads) {
      const int expert = first + thread_index();
      const int choice = expert < experts() ? find_choice(choices, token, expert) : -1;
      const float weight = choice < 0 ? 0.0F : row_of<float>(choices.weights, 0)[choice];
      const auto [before, total] = count_in_block(choice < 0 ? 0 : 1, first / max_threads % 2);
      if (choice >= 0) listed[count + before] = {choice - origin, weight};
      count += total;
    }
    sync_block();
    return count;
  }
};

}  // namespace shardlm::gpu
