// Chooses each token's experts, and lists the choices by expert. Also the gradient of that.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "device/cpu/kernels.h"

namespace shardlm {
namespace {

struct Choice {
  int32_t expert;
  float weight;
};

// Keeps the best so far in falling order, with the scores in place of the weights.
void find_best(std::span<const float> scores, std::span<Choice> best) {
  size_t count = 0;
  for (size_t expert = 0; expert < scores.size(); ++expert) {
    const float score = scores[expert];
    if (count == best.size() && !(score > best.back().weight)) continue;
    count = std::min(count + 1, best.size());
    size_t place = count - 1;
    for (; place > 0 && score > best[place - 1].weight; --place) {
      best[place] = best[place - 1];
    }
    best[place] = {static_cast<int32_t>(expert), score};
  }
}

// In f64, so that hosts with unlike C libraries round to the same f32.
void choose(const Route& kernel, int64_t token, std::span<Choice> choices) {
  const std::span scores(kernel.scores.row<const float>(token), kernel.scores.columns);
  const auto routed = scores.first(scores.size() - kernel.shared);
  const auto best = choices.first(kernel.chosen);
  find_best(routed, best);

  const double highest = best.front().weight;
  double sum = 0;
  if (kernel.normalizes) {
    for (const Choice& choice : best) {
      sum += std::exp(choice.weight - highest);
    }
  } else {
    for (const float score : routed) {
      sum += std::exp(score - highest);
    }
  }
  // Otherwise a score that is not a number would pass unseen, if it is not chosen.
  if (std::ranges::any_of(routed, [](float score) { return std::isnan(score); })) {
    sum = std::numeric_limits<double>::quiet_NaN();
  }
  for (Choice& choice : best) {
    choice.weight = static_cast<float>(std::exp(choice.weight - highest) / sum);
  }
  for (size_t expert = routed.size(); expert < scores.size(); ++expert) {
    choices[best.size() + expert - routed.size()] = {
        static_cast<int32_t>(expert),
        static_cast<float>(1 / (1 + std::exp(-double{scores[expert]})))};
  }
}

// On entry, the token's row has each choice's weight times that weight's gradient. `shares` has
// the weights, with zeros for the experts that were not chosen.
void differentiate_token(const RouteGradient& kernel, int64_t token, std::span<float> shares) {
  const std::span scores(kernel.forward.scores.row<const float>(token), shares.size());
  const std::span gradient(kernel.score_gradient.row<float>(token), shares.size());
  const auto pull_towards = [&](double mean) {
    for (size_t expert = 0; expert < shares.size(); ++expert) {
      gradient[expert] = static_cast<float>(gradient[expert] - (shares[expert] * mean));
    }
  };
  const double mean = std::accumulate(gradient.begin(), gradient.end(), 0.0);
  if (kernel.forward.normalizes) pull_towards(mean);
  if (kernel.forward.normalizes && kernel.costs.empty()) return;

  const double highest = std::ranges::max(scores);
  std::ranges::transform(scores, shares.begin(),
                         [&](float score) { return std::exp(score - highest); });
  const double sum = std::accumulate(shares.begin(), shares.end(), 0.0);
  for (float& share : shares) {
    share = static_cast<float>(share / sum);
  }
  if (!kernel.forward.normalizes) pull_towards(mean);
  if (kernel.costs.empty()) return;

  const float* costs = kernel.costs.row<float>(0);
  const double cost = std::inner_product(shares.begin(), shares.end(), costs, 0.0);
  kernel.token_costs.row<float>(0)[token] += static_cast<float>(cost);
  for (size_t expert = 0; expert < shares.size(); ++expert) {
    gradient[expert] += static_cast<float>(shares[expert] * (costs[expert] - cost));
  }
}

// Calls `visit(choice, expert, that expert's scale)` for each choice.
template <class Visit>
void for_each_scaled_choice(const ScaleChoices& kernel, const Visit& visit) {
  const int32_t* bounds = kernel.choices.bounds.row<int32_t>(0);
  for (int64_t expert = 0; expert < kernel.scales.columns; ++expert) {
    if (bounds[expert] == bounds[expert + 1]) continue;
    float scale = 0;
    widen(kernel.scales.dtype, kernel.scales.slice_columns({expert, expert + 1}).data, {&scale, 1});
    for (int32_t choice = bounds[expert]; choice < bounds[expert + 1]; ++choice) {
      visit(choice, expert, scale);
    }
  }
}

}  // namespace

void run_on_cpu(const ScaleChoices& kernel, KernelContext& /*context*/) {
  for_each_scaled_choice(kernel, [&](int32_t choice, int64_t /*expert*/, float scale) {
    kernel.weights.row<float>(0)[choice] = kernel.choices.weights.row<float>(0)[choice] * scale;
  });
}

void run_on_cpu(const ScaleChoicesGradient& kernel, KernelContext& context) {
  const Choices& choices = kernel.forward.choices;
  context.run(Clear{kernel.scale_gradients});
  for_each_scaled_choice(kernel.forward, [&](int32_t choice, int64_t expert, float scale) {
    float& gradient = kernel.gradient.row<float>(0)[choice];
    kernel.scale_gradients.row<float>(choices.tokens.row<int32_t>(0)[choice])[expert] =
        gradient * choices.weights.row<float>(0)[choice];
    gradient *= scale;
  });
}

void run_on_cpu(const RouteGradient& kernel, KernelContext& context) {
  const Tensor& gradient = kernel.score_gradient;
  if (gradient.empty()) return;
  const int64_t routed = gradient.columns - kernel.forward.shared;
  const Tensor shares =
      Tensor::dense(context.shared_scratch(gradient.rows * routed * size_of(DType::f32)),
                    DType::f32, gradient.rows, routed);
  context.run(Clear{shares});
  context.run(Clear{gradient});

  const Choices& choices = kernel.forward.choices;
  const int32_t* bounds = choices.bounds.row<int32_t>(0);
  for (int64_t expert = 0; expert < gradient.columns; ++expert) {
    for (int32_t choice = bounds[expert]; choice < bounds[expert + 1]; ++choice) {
      const int32_t token = choices.tokens.row<int32_t>(0)[choice];
      const float weight = choices.weights.row<float>(0)[choice];
      const float product = weight * kernel.weight_gradient.row<float>(0)[choice];
      gradient.row<float>(token)[expert] = expert < routed ? product : product * (1 - weight);
      if (expert < routed) shares.row<float>(token)[expert] = weight;
    }
  }
  context.for_each_row(gradient, [&](int64_t token) {
    differentiate_token(kernel, token, {shares.row<float>(token), static_cast<size_t>(routed)});
  });
}

void run_on_cpu(const Route& kernel, KernelContext& context) {
  const int64_t each = kernel.chosen + kernel.shared;
  const int64_t count = kernel.scores.rows * each;
  const std::span by_token(
      reinterpret_cast<Choice*>(context.shared_scratch(count * int64_t{sizeof(Choice)})), count);
  context.for_each_row(kernel.scores, [&](int64_t token) {
    choose(kernel, token, by_token.subspan(token * each, each));
  });

  // A counting sort from the back, which leaves each bound at its expert's first choice.
  const std::span bounds(kernel.choices.bounds.row<int32_t>(0), kernel.choices.bounds.columns);
  std::ranges::fill(bounds, 0);
  for (const Choice& choice : by_token) {
    ++bounds[choice.expert];
  }
  std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
  for (int64_t index = count - 1; index >= 0; --index) {
    const int32_t place = --bounds[by_token[index].expert];
    kernel.choices.tokens.row<int32_t>(0)[place] = static_cast<int32_t>(index / each);
    kernel.choices.weights.row<float>(0)[place] = by_token[index].weight;
  }
}

}  // namespace shardlm
