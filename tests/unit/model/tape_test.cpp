#include "model/tape/tape.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "device/cpu/cpu_device.h"

namespace shardlm {
namespace {

constexpr int64_t width = 16;
constexpr int64_t matrices = 6;
constexpr int64_t weight_count = (matrices * width * width) + width;

// A block that no family has. It reads one value three times and another never, and has two
// branches off the residual open at once.
class BranchingBlock {
 public:
  BranchingBlock() {
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 0.3F);
    std::ranges::generate(weights, [&] { return normal(random); });
  }

  double loss(WeightFormat format) {
    Arena arena(memory_.get());
    const DType dtype = activation_dtype(format);
    const Tensor flat = arena.take(dtype, 1, weight_count);
    queue_->run(Convert{.input = as_tensor(weights), .output = flat});
    std::vector<Projection> projections;
    for (int64_t index = 0; index < matrices; ++index) {
      std::byte* data = flat.data + (index * width * width * size_of(dtype));
      projections.push_back(
          {.matrices = {{{width, width, format}, data}}, .training = {.biases = {Tensor{}}}});
    }
    const auto matrix = [&](int64_t index) -> const Projection& { return projections[index]; };
    const Norm norm{NormKind::rms, 1e-5F, flat.slice_columns({weight_count - width, weight_count})};

    Tape tape(*queue_, arena, spec_, tokens_, {.dtype = dtype, .logit_rows = 4, .loss_scale = 1});
    const Tape::Mark start = tape.mark();
    Value residual = tape.embed(matrix(0), 1);
    const Value shared = tape.linear(residual, matrix(1), {norm, Activation::silu});
    const Value beside = tape.linear(residual, matrix(2), {norm});
    tape.linear(shared, matrix(3), {});
    residual = tape.add_linear(residual, tape.linear(shared, matrix(3), {norm}), matrix(4));
    residual = tape.add_normalized(residual, beside, norm);
    residual = tape.add_linear(residual, shared, matrix(5));
    tape.predict(residual, norm, matrix(0));

    gradient.assign(weight_count, 0);
    tape.unwind(start, {flat, as_tensor(gradient), /*accumulate=*/true});
    const std::vector<float> losses = tape.losses();
    return std::accumulate(losses.begin(), losses.end(), 0.0);
  }

  std::vector<float> weights = std::vector<float>(weight_count);
  std::vector<float> gradient;

 private:
  static Tensor as_tensor(std::vector<float>& values) {
    return Tensor::dense(values.data(), DType::f32, 1, std::ssize(values));
  }

  ModelSpec spec_{.hidden = width};
  TrainingTokens tokens_{{3, 9, 4}, {0, 1, 2}, {0, 3}, {0, 1, 2}, {9, 4, 12}};
  std::unique_ptr<Device> device_ = open_cpu_device({});
  std::unique_ptr<Queue> queue_ = device_->create_queue();
  Buffer memory_ = device_->allocate(mebibyte, MemoryUse::dense);
};

TEST(Tape, AddsUpTheGradientsOfAValueThatIsReadSeveralTimes) {
  BranchingBlock block;
  block.loss(WeightFormat::f32);
  const std::vector<float> gradient = block.gradient;
  constexpr float step = 1e-3F;
  for (int64_t index = 0; index < weight_count; index += 7) {
    const float weight = block.weights[index];
    block.weights[index] = weight + step;
    const double above = block.loss(WeightFormat::f32);
    block.weights[index] = weight - step;
    const double below = block.loss(WeightFormat::f32);
    block.weights[index] = weight;
    EXPECT_NEAR(gradient[index], (above - below) / (2 * step), 2e-3) << index;
  }
}

TEST(Tape, AddsThemUpInBf16Too) {
  BranchingBlock block;
  block.loss(WeightFormat::f32);
  const std::vector<float> exact = block.gradient;
  block.loss(WeightFormat::bf16);
  double error = 0;
  double size = 0;
  for (int64_t index = 0; index < weight_count; ++index) {
    error += std::pow(block.gradient[index] - exact[index], 2);
    size += std::pow(exact[index], 2);
  }
  EXPECT_LT(std::sqrt(error / size), 0.02);
}

}  // namespace
}  // namespace shardlm
