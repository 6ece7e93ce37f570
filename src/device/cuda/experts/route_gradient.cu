// RouteGradient, with a warp for each token. A lane takes every 32nd expert in each pass.
#include "device/cuda/experts/find_choice.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

struct RouteGradientKernel {
  static constexpr int max_threads = warp_lanes;
  static constexpr int min_resident_blocks = 1;

  RouteGradient job;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int token = block_index().x;
    float* gradient = row_of<float>(job.score_gradient, token);
    auto* weights = static_cast<float*>(shared_memory());
    const float mean = spread_choices(token, gradient, weights);

    const float* scores = row_of<float>(job.forward.scores, token);
    const float* costs = job.costs.columns == 0 ? nullptr : row_of<float>(job.costs, 0);
    float highest = -infinity;
    for_each_routed([&](int expert) { highest = fmaxf(highest, scores[expert]); });
    highest = warp_max(highest);
    float sum = 0;
    float cost = 0;
    for_each_routed([&](int expert) {
      const float share = expf(scores[expert] - highest);
      sum += share;
      if (costs != nullptr) cost += share * costs[expert];
    });
    sum = warp_sum(sum);
    cost = warp_sum(cost) / sum;
    for_each_routed([&](int expert) {
      const float share = expf(scores[expert] - highest) / sum;
      gradient[expert] -= (job.forward.normalizes ? weights[expert] : share) * mean;
      if (costs != nullptr) gradient[expert] += share * (costs[expert] - cost);
    });
    if (costs != nullptr && lane_index() == 0) row_of<float>(job.token_costs, 0)[token] += cost;
  }

 private:
  GPU_FUNCTION int routed() const {
    return static_cast<int>(job.score_gradient.columns - job.forward.shared);
  }

  template <class Visit>
  GPU_FUNCTION void for_each_routed(Visit visit) const {
    for (int expert = lane_index(); expert < routed(); expert += warp_lanes) {
      visit(expert);
    }
  }

  // Gives each expert its weight, or zero, and that times its gradient, whose sum over the routed
  // experts it returns. A shared expert's gradient is then whole.
  GPU_FUNCTION float spread_choices(int token, float* gradient, float* weights) const {
    const Choices& choices = job.forward.choices;
    float sum = 0;
    for (int expert = lane_index(); expert < job.score_gradient.columns; expert += warp_lanes) {
      const int choice = find_choice(choices, token, expert);
      const float weight = choice < 0 ? 0.0F : row_of<float>(choices.weights, 0)[choice];
      const float product =
          choice < 0 ? 0.0F : weight * row_of<float>(job.weight_gradient, 0)[choice];
      weights[expert] = weight;
      gradient[expert] = expert < routed() ? product : product * (1 - weight);
      if (expert < routed()) sum += product;
    }
    return warp_sum(sum);
  }
};

void enqueue(Workspace& workspace, const RouteGradient& kernel) {
  const Tensor& gradient = kernel.score_gradient;
  if (gradient.empty()) return;
  launch(workspace.stream(),
         {.x = gradient.rows, .threads = warp_lanes, .shared_bytes = gradient.row_bytes()},
         RouteGradientKernel{kernel});
}

}  // namespace shardlm::gpu
