// DeltaRule, SigmoidGate and its gradient against plain double precision.
#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "unit/device/reference.h"
#include "unit/device/suite.h"

namespace shardlm::test {
namespace {

constexpr float epsilon = 1e-3F;

double sigmoid(double value) {
  return 1 / (1 + std::exp(-value));
}

double sum_of_squares(const double* values, int64_t count) {
  double sum = 0;
  for (int64_t index = 0; index < count; ++index) {
    sum += values[index] * values[index];
  }
  return sum;
}

// One sequence through one rank's heads.
struct Problem {
  // With no `dims`, those of the keys and the values are small and awkward.
  Problem(int64_t tokens, Random& random, std::array<int64_t, 2> dims = {})
      : group_size(random.between(1, 3)),
        group_offset(random.between(0, group_size - 1)),
        shape{.value_heads = random.between(1, 3),
              .key_dim = dims[0] > 0 ? dims[0] : awkward_size(40, random),
              .value_dim = dims[1] > 0 ? dims[1] : awkward_size(70, random),
              .taps = random.between(1, 5)} {
    shape.key_heads = divide_up(group_offset + shape.value_heads, group_size);
    inputs = random.values(tokens, shape.channels() + width());
    controls = random.values(tokens, 2 * shape.value_heads, 2);
    filters = random.values(shape.taps, shape.channels());
    log_rates = random.values(1, shape.value_heads, 3);
    step_biases = random.values(1, shape.value_heads);
    norm_weight = random.values(1, shape.value_dim);
  }

  int64_t width() const { return shape.value_heads * shape.value_dim; }

  int64_t group_size;
  int64_t group_offset;
  StateShape shape;
  Values inputs;
  Values controls;
  Values filters;
  Values log_rates;
  Values step_biases;
  Values norm_weight;
};

Values convolved(const Problem& problem) {
  Values mixed(problem.inputs.rows, problem.shape.channels());
  for (int64_t token = 0; token < mixed.rows; ++token) {
    for (int64_t channel = 0; channel < mixed.columns; ++channel) {
      double sum = 0;
      for (int64_t back = 0; back < std::min(problem.shape.taps, token + 1); ++back) {
        sum += problem.inputs[token - back][channel] *
               problem.filters[problem.shape.taps - 1 - back][channel];
      }
      mixed[token][channel] = activate(Activation::silu, sum);
    }
  }
  return mixed;
}

// A head's outputs ahead of the norm.
Values recurrence(const Problem& problem, const Values& mixed, int64_t head) {
  const auto [key_heads, value_heads, key_dim, value_dim, taps] = problem.shape;
  const int64_t key_head = (problem.group_offset + head) / problem.group_size;
  Values state(value_dim, key_dim);
  Values outputs(mixed.rows, value_dim);
  for (int64_t token = 0; token < mixed.rows; ++token) {
    const double* query = mixed[token] + (key_head * key_dim);
    const double* key = query + (key_heads * key_dim);
    const double* value = mixed[token] + (2 * key_heads * key_dim) + (head * value_dim);
    const double query_length =
        std::sqrt((sum_of_squares(query, key_dim) + 1e-6) * static_cast<double>(key_dim));
    const double key_length = std::sqrt(sum_of_squares(key, key_dim) + 1e-6);
    const double step = problem.controls[token][value_heads + head] + problem.step_biases[0][head];
    const double kept = std::pow(1 + std::exp(step), -std::exp(problem.log_rates[0][head]));
    for (int64_t column = 0; column < value_dim; ++column) {
      double missing = value[column];
      for (int64_t row = 0; row < key_dim; ++row) {
        state[column][row] *= kept;
        missing -= state[column][row] * key[row] / key_length;
      }
      for (int64_t row = 0; row < key_dim; ++row) {
        state[column][row] +=
            key[row] / key_length * missing * sigmoid(problem.controls[token][head]);
        outputs[token][column] += state[column][row] * query[row] / query_length;
      }
    }
  }
  return outputs;
}

Estimates expected_outputs(const Problem& problem) {
  const Values mixed = convolved(problem);
  const int64_t value_dim = problem.shape.value_dim;
  Estimates expected(mixed.rows, problem.width());
  for (int64_t head = 0; head < problem.shape.value_heads; ++head) {
    const Values outputs = recurrence(problem, mixed, head);
    for (int64_t token = 0; token < mixed.rows; ++token) {
      const double size = std::sqrt(
          (sum_of_squares(outputs[token], value_dim) / static_cast<double>(value_dim)) + epsilon);
      for (int64_t index = 0; index < value_dim; ++index) {
        const int64_t column = (head * value_dim) + index;
        const double gate = problem.inputs[token][mixed.columns + column];
        expected[token][column] = {
            outputs[token][index] / size * problem.norm_weight[0][index] * gate * sigmoid(gate),
            f32_error / size};
      }
    }
  }
  return expected;
}

// Runs steps of pieces of a problem's sequence, over slots that start out as NaN.
class Stepper {
 public:
  struct Piece {
    Range tokens;
    StateRun slots;
  };

  Stepper(Rig& rig, const Problem& problem, DType dtype, Layout layout, int64_t slots = 4)
      : rig_(rig), problem_(problem), dtype_(dtype), layout_(layout) {
    slots_ = rig.output(slots, problem.shape.slot_bytes() / 4, DType::f32, Layout::dense).data;
  }

  Values step(const std::vector<Piece>& pieces) {
    Values inputs;
    Values controls;
    Values runs;
    Values state_runs;
    for (const auto& [tokens, slots] : pieces) {
      runs.append_rows(row_of({inputs.rows, tokens.size(), 0, 0}));
      state_runs.append_rows(row_of({slots.source, slots.target, slots.saved, slots.saved_after,
                                     slots.replayed, slots.tentative}));
      inputs.append_rows(problem_.inputs.slice_rows(tokens));
      controls.append_rows(problem_.controls.slice_rows(tokens));
    }
    const auto input = [&](const Values& values) {
      return rig_.input(values, DType::f32, layout_);
    };
    const DeltaRule kernel{.inputs = input(inputs),
                           .controls = input(controls),
                           .filters = input(problem_.filters),
                           .activation = Activation::silu,
                           .log_rates = input(problem_.log_rates),
                           .step_biases = input(problem_.step_biases),
                           .group_size = problem_.group_size,
                           .group_offset = problem_.group_offset,
                           .norm = {NormKind::rms, epsilon, input(problem_.norm_weight)},
                           .runs = rig_.input(runs, DType::i32, Layout::dense),
                           .state_runs = rig_.input(state_runs, DType::i32, Layout::dense),
                           .states = {problem_.shape, slots_},
                           .output = rig_.output(inputs.rows, problem_.width(), dtype_, layout_)};
    rig_.queue().run(kernel);
    return rig_.read(kernel.output);
  }

 private:
  Rig& rig_;
  const Problem& problem_;
  DType dtype_;
  Layout layout_;
  std::byte* slots_;
};

TEST_P(Kernels, DeltaRuleIsRight) {
  with_seeds_twice(24, [&](Random& random) {
    const Problem problem(random.pick<int64_t>({1, 3, 20, 70}), random);
    const DType dtype = any_narrow(random);
    Stepper stepper(rig(), problem, dtype, any_layout(random));
    EXPECT_TRUE(within(stepper.step({{{0, problem.inputs.rows}, {}}}),
                       rounded_to(dtype, expected_outputs(problem))));
  });
}

TEST_P(Kernels, DeltaRuleIsRightForWideHeads) {
  for (const auto dims : {std::array<int64_t, 2>{128, 128}, {129, 20}, {24, 200}, {256, 256}}) {
    with_seed([&](Random& random) {
      const Problem problem(sized(50, 6), random, dims);
      Stepper stepper(rig(), problem, DType::f32, any_layout(random));
      Values outputs = stepper.step({{{0, 1}, {}}});
      outputs.append_rows(stepper.step({{{1, problem.inputs.rows}, {.source = 0}}}));
      EXPECT_TRUE(within(outputs, expected_outputs(problem)));
    });
  }
}

TEST_P(Kernels, DeltaRuleGivesEachOfManyRunsTheBitsThatItHasAlone) {
  with_seeds(4, [&](Random& random) {
    constexpr int32_t runs = 40;
    const Problem problem(8, random);
    Stepper stepper(rig(), problem, DType::f32, any_layout(random), runs);
    const Values whole = stepper.step({{{0, 8}, {}}});
    std::vector<Stepper::Piece> first;
    std::vector<Stepper::Piece> second;
    Values expected;
    for (int32_t slot = 0; slot < runs; ++slot) {
      const int64_t cut = random.between(1, 4);
      const auto tentative = static_cast<int32_t>(random.between(0, cut - 1));
      first.push_back({{0, cut}, {.target = slot, .tentative = tentative}});
      second.push_back({{cut, cut + random.between(1, 4)},
                        {.source = slot, .target = slot, .replayed = tentative}});
      expected.append_rows(whole.slice_rows(second.back().tokens));
    }
    stepper.step(first);
    EXPECT_TRUE(same_bits(stepper.step(second), expected));
  });
}

TEST_P(Kernels, DeltaRuleHasTheSameBitsInAnyPiecesAndSlots) {
  with_seeds(12, [&](Random& random) {
    const Problem problem(random.pick<int64_t>({9, sized(140, 40)}), random);
    Stepper stepper(rig(), problem, DType::f32, any_layout(random));
    Values outputs;
    int32_t slot = no_slot;
    for (const Range piece : random.pieces(problem.inputs.rows, random.pick<int64_t>({2, 80}))) {
      const auto target = static_cast<int32_t>(random.between(0, 1));
      outputs.append_rows(stepper.step({{piece, {.source = slot, .target = target}}}));
      slot = target;
    }
    EXPECT_TRUE(same_bits(outputs, stepper.step({{{0, problem.inputs.rows}, {}}})));
  });
}

TEST_P(Kernels, DeltaRuleCarriesOnFromASavedStateThatRunsShare) {
  with_seeds(16, [&](Random& random) {
    const Problem problem(random.pick<int64_t>({6, sized(90, 40)}), random);
    const int64_t tokens = problem.inputs.rows;
    Stepper stepper(rig(), problem, DType::f32, any_layout(random));
    const Values whole = stepper.step({{{0, tokens}, {}}});

    const int64_t saved_at = random.between(2, tokens - 1);
    const Range saving{random.between(1, saved_at - 1), random.between(saved_at, tokens)};
    stepper.step({{{0, saving.begin}, {}}});
    const StateRun slots{0, 0, 1, static_cast<int32_t>(saved_at - saving.begin)};
    EXPECT_TRUE(same_bits(stepper.step({{saving, slots}}), whole.slice_rows(saving)));

    const Range rest{saved_at, tokens};
    Values twice = whole.slice_rows(rest);
    twice.append_rows(whole.slice_rows(rest));
    EXPECT_TRUE(same_bits(stepper.step({{rest, {1, 2}}, {rest, {1, 3}}}), twice));
  });
}

TEST_P(Kernels, DeltaRuleHasTheSameBitsWhateverTentativeTokensAreTakenBack) {
  with_seeds(12, [&](Random& random) {
    const Problem problem(60, random);
    Stepper stepper(rig(), problem, DType::f32, any_layout(random));
    const Values whole = stepper.step({{{0, 60}, {}}});
    stepper.step({{{0, 1}, {}}});
    for (int64_t settled = 1, kept = 1; kept < 50;) {
      const Range tokens{kept, kept + random.between(1, 9)};
      const int64_t tentative =
          random.between(0, std::min(max_tentative_tokens, tokens.end - settled));
      const StateRun slots{.source = 0,
                           .replayed = static_cast<int32_t>(kept - settled),
                           .tentative = static_cast<int32_t>(tentative)};
      ASSERT_TRUE(same_bits(stepper.step({{tokens, slots}}), whole.slice_rows(tokens)));
      settled = tokens.end - tentative;
      kept = random.between(settled, tokens.end);
    }
  });
}

TEST_P(Kernels, SigmoidGateIsRight) {
  with_seeds_twice(12, [&](Random& random) {
    const DType dtype = any_narrow(random);
    const Values gate = random.values(random.between(1, 9), awkward_size(200, random), 6);
    const Values values = rounded(random.values(gate.rows, gate.columns), dtype);
    const Tensor gated = rig().output(values, gate.rows, gate.columns, dtype, any_layout(random));
    const SigmoidGate kernel{rig().input(gate, DType::f32, any_layout(random)), gated, gated};
    rig().queue().run(kernel);

    Estimates expected(gate.rows, gate.columns);
    for (size_t index = 0; index < expected.cells.size(); ++index) {
      const double value = values.cells[index] * sigmoid(gate.cells[index]);
      expected.cells[index] = {value, std::abs(value) * f32_error};
    }
    EXPECT_TRUE(within(rig().read(kernel.values), rounded_to(dtype, expected)));
  });
}

TEST_P(Kernels, SigmoidGateGradientIsRight) {
  with_seeds_twice(12, [&](Random& random) {
    const DType dtype = any_narrow(random);
    const Values gate =
        rounded(random.values(random.between(1, 9), awkward_size(300, random), 6), dtype);
    const Values values = rounded(random.values(gate.rows, gate.columns), dtype);
    const Values gradient = rounded(random.values(gate.rows, gate.columns), dtype);
    const auto input = [&](const Values& own) {
      return rig().input(own, dtype, any_layout(random));
    };
    const auto output = [&] {
      return rig().output(gate.rows, gate.columns, dtype, any_layout(random));
    };
    const SigmoidGateGradient kernel{input(gate), input(values), input(gradient), output(),
                                     output()};
    rig().queue().run(kernel);

    Estimates of_gate(gate.rows, gate.columns);
    Estimates of_values = of_gate;
    for (size_t index = 0; index < gate.cells.size(); ++index) {
      const double passed = gradient.cells[index] * sigmoid(gate.cells[index]);
      const double slope = passed * values.cells[index] * sigmoid(-gate.cells[index]);
      of_values.cells[index] = {passed, std::abs(passed) * f32_error};
      of_gate.cells[index] = {slope, std::abs(slope) * f32_error};
    }
    EXPECT_TRUE(within(rig().read(kernel.gate_gradient), rounded_to(dtype, of_gate)));
    EXPECT_TRUE(within(rig().read(kernel.value_gradient), rounded_to(dtype, of_values)));
  });
}

}  // namespace
}  // namespace shardlm::test
