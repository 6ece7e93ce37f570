// Training's recurrent kernels against plain double precision, and their gradients against the
// slopes of that.
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

std::vector<int64_t> sequence_bounds(int64_t tokens, Random& random) {
  std::vector<int64_t> bounds{0};
  for (const Range sequence : random.pieces(tokens, tokens)) {
    bounds.push_back(sequence.end);
  }
  return bounds;
}

double inner_product_of(const Values& left, const Values& right) {
  return std::inner_product(left.cells.begin(), left.cells.end(), right.cells.begin(), 0.0);
}

void expect_near_all(const Values& actual, const Values& expected) {
  const double size = std::sqrt(inner_product_of(expected, expected));
  Estimates estimates(expected.rows, expected.columns);
  std::ranges::transform(expected.cells, estimates.cells.begin(),
                         [&](double value) { return Estimate{value, f32_error * size}; });
  EXPECT_TRUE(within(actual, estimates));
}

// Along a random direction of `input`, which `loss` reads.
void expect_slope(Values& input, const Values& gradient, const std::function<double()>& loss,
                  Random& random) {
  constexpr double step = 1e-6;
  const Values direction = random.values(input.rows, input.columns);
  const auto loss_at = [&](double distance) {
    const Values start = input;
    for (size_t cell = 0; cell < input.cells.size(); ++cell) {
      input.cells[cell] += distance * direction.cells[cell];
    }
    const double moved = loss();
    input = start;
    return moved;
  };
  EXPECT_NEAR(inner_product_of(gradient, direction), (loss_at(step) - loss_at(-step)) / (2 * step),
              1e-4 * (0.1 + std::sqrt(inner_product_of(gradient, gradient))));
}

Values plain_convolution(const Values& input, const Values& filters,
                         const std::vector<int64_t>& bounds, int64_t dilation) {
  Values output(input.rows, input.columns);
  for (int64_t token = 0; token < input.rows; ++token) {
    const int64_t start = *(std::ranges::upper_bound(bounds, token) - 1);
    for (int64_t channel = 0; channel < input.columns; ++channel) {
      double sum = 0;
      for (int64_t back = 0; back < filters.columns && token - (back * dilation) >= start; ++back) {
        sum += input[token - (back * dilation)][channel] *
               filters[channel][filters.columns - 1 - back];
      }
      output[token][channel] = sum / (1 + std::exp(-sum));
    }
  }
  return output;
}

TEST_P(Kernels, ConvolveAndItsGradientAreRight) {
  with_seeds_twice(20, [&](Random& random) {
    Values input = random.values(random.between(1, 60), awkward_size(300, random));
    Values filters = random.values(input.columns, random.pick<int64_t>({1, 3, 4, max_taps}));
    const std::vector<int64_t> bounds = sequence_bounds(input.rows, random);
    const Values weights = random.values(input.rows, input.columns);
    const auto upload = [&](const Values& values) {
      return rig().input(values, DType::f32, any_layout(random));
    };
    const auto like = [&](const Values& values, DType dtype = DType::f32) {
      return rig().output(values.rows, values.columns, dtype, any_layout(random));
    };
    const int64_t dilation = rig().device().is_host() ? random.between(1, 3) : 1;
    const Convolve forward{upload(input),    upload(filters),
                           Activation::silu, rig().input(row_of(bounds), DType::i32, Layout::dense),
                           like(input),      dilation};
    const bool is_on_grid = random.coin() && rig().device().is_host();
    const ConvolveGradient back{forward, upload(weights), like(input),
                                like(filters, is_on_grid ? DType::f64 : DType::f32)};
    rig().queue().run(forward);
    rig().queue().run(back);

    expect_near_all(rig().read(forward.output),
                    plain_convolution(input, filters, bounds, dilation));
    const auto loss = [&] {
      return inner_product_of(plain_convolution(input, filters, bounds, dilation), weights);
    };
    expect_slope(input, rig().read(back.input_gradient), loss, random);
    Values gradient = rig().read(back.filter_gradient);
    expect_slope(filters, gradient, loss, random);

    ConvolveGradient again = back;
    again.accumulate_filters = true;
    rig().queue().run(again);
    std::ranges::for_each(gradient.cells, [](double& each) { each *= 2; });
    expect_near_all(rig().read(back.filter_gradient), gradient);
  });
}

struct ScanCase {
  StateShape shape;
  std::vector<int64_t> bounds;
  Values channels, controls, log_rates, step_biases;

  std::vector<double> unit_head(int64_t token, int64_t head) const {
    const double* first = channels[token] + (head * shape.key_dim);
    std::vector<double> unit(first, first + shape.key_dim);
    const double length = std::sqrt(std::inner_product(unit.begin(), unit.end(), first, 1e-6));
    std::ranges::transform(unit, unit.begin(), [&](double each) { return each / length; });
    return unit;
  }

  // The state has a row for each of the value's elements.
  void advance(int64_t token, int64_t head, Values& state, double* output) const {
    const int64_t key_head = head / (shape.value_heads / shape.key_heads);
    const std::vector<double> query = unit_head(token, key_head);
    const std::vector<double> key = unit_head(token, shape.key_heads + key_head);
    const double* value =
        channels[token] + (2 * shape.key_heads * shape.key_dim) + (head * shape.value_dim);
    const double step = controls[token][shape.value_heads + head] + step_biases[0][head];
    const double kept = std::exp(-std::exp(log_rates[0][head]) * std::log1p(std::exp(step)));
    for (int64_t row = 0; row < state.rows; ++row) {
      const double recalled = kept * std::inner_product(key.begin(), key.end(), state[row], 0.0);
      const double change = (value[row] - recalled) / (1 + std::exp(-controls[token][head]));
      std::transform(key.begin(), key.end(), state[row], state[row],
                     [&](double own, double old) { return (kept * old) + (own * change); });
      output[row] = std::inner_product(query.begin(), query.end(), state[row], 0.0) /
                    std::sqrt(shape.key_dim);
    }
  }

  Values output() const {
    Values output(channels.rows, shape.value_heads * shape.value_dim);
    for (int64_t head = 0; head < shape.value_heads; ++head) {
      Values state;
      for (int64_t token = 0; token < channels.rows; ++token) {
        if (std::ranges::binary_search(bounds, token)) state = {shape.value_dim, shape.key_dim};
        advance(token, head, state, output[token] + (head * shape.value_dim));
      }
    }
    return output;
  }
};

void check_scan(Rig& rig, const StateShape& shape, int64_t tokens, Random& random,
                double log_rate_shift = 0) {
  const int64_t heads = shape.value_heads;
  ScanCase plain{shape,
                 sequence_bounds(tokens, random),
                 random.values(tokens, shape.channels()),
                 random.values(tokens, 2 * heads, 2),
                 random.values(1, heads, 3),
                 random.values(1, heads)};
  std::ranges::for_each(plain.log_rates.cells, [&](double& each) { each += log_rate_shift; });
  plain.log_rates = rounded(plain.log_rates, DType::f32);
  const Values weights = random.values(tokens, heads * shape.value_dim);
  const auto upload = [&](const Values& values) {
    return rig.input(values, DType::f32, any_layout(random));
  };
  const auto like = [&](const Values& values) {
    return rig.output(values.rows, values.columns, DType::f32, any_layout(random));
  };
  const DeltaScan forward{shape,
                          upload(plain.channels),
                          upload(plain.controls),
                          upload(plain.log_rates),
                          upload(plain.step_biases),
                          rig.input(row_of(plain.bounds), DType::i32, Layout::dense),
                          tokens,
                          like(weights),
                          like(weights)};
  const DeltaScanGradient back{forward, upload(weights), like(plain.channels), like(plain.controls),
                               like(plain.controls)};
  const Tensor rate_sums = rig.output(1, 2 * heads, DType::f32, Layout::dense);
  rig.queue().run(forward);
  rig.queue().run(back);
  rig.queue().run(ColumnSums{back.rate_gradients, /*accumulate=*/false, rate_sums});

  expect_near_all(rig.read(forward.output), plain.output());
  const auto loss = [&] { return inner_product_of(plain.output(), weights); };
  expect_slope(plain.channels, rig.read(back.channel_gradient), loss, random);
  expect_slope(plain.controls, rig.read(back.control_gradient), loss, random);
  const Values rates = rig.read(rate_sums);
  expect_slope(plain.log_rates, rates.slice_columns({0, heads}), loss, random);
  expect_slope(plain.step_biases, rates.slice_columns({heads, 2 * heads}), loss, random);
}

TEST_P(Kernels, DeltaScanAndItsGradientAreRight) {
  with_seeds_twice(12, [&](Random& random) {
    const int64_t key_heads = random.between(1, 2);
    const StateShape shape{key_heads, key_heads * random.between(1, 2), random.between(2, 40),
                           random.between(1, 40)};
    check_scan(rig(), shape, random.between(1, 40), random);
  });
}

TEST_P(Kernels, DeltaScanAndItsGradientAreRightForWideHeadsAndLongSequences) {
  with_seed([&](Random& random) { check_scan(rig(), {1, 2, 128, 128}, sized(40, 6), random); });
  with_seed([&](Random& random) { check_scan(rig(), {1, 1, 200, 150}, sized(40, 11), random); });
  // Its head forgets slowly, so that tokens far apart meet.
  with_seed([&](Random& random) {
    check_scan(rig(), {1, 1, 8, 8}, sized(300, 150), random, /*log_rate_shift=*/-6);
  });
}

}  // namespace
}  // namespace shardlm::test
