#include "train/deepspeed/config.h"

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <random>

#include "support/input_error.h"

namespace shardlm {
namespace {

TrainSettings applied(const std::string& text, int ranks = 1, const FlagNames& given = {},
                      TrainSettings settings = {}) {
  apply_deepspeed_config({"ds.json", text}, ranks, given, settings);
  return settings;
}

std::string batch_sizes(std::string_view total, std::string_view micro, std::string_view turns) {
  return fmt::format(R"({{"train_batch_size": {}, "train_micro_batch_size_per_gpu": {},
                         "gradient_accumulation_steps": {}}})",
                     total, micro, turns);
}

TEST(DeepSpeedConfig, AnyTwoBatchSizesGiveTheThird) {
  std::mt19937 generator(1);
  std::uniform_int_distribution<int> small(1, 9);
  for (int trial = 0; trial < 200; ++trial) {
    const int ranks = small(generator);
    const int micro = small(generator);
    const int turns = small(generator);
    std::vector<std::string> sizes{std::to_string(ranks * micro * turns), std::to_string(micro),
                                   std::to_string(turns), ""};
    sizes[trial % 4] = trial % 8 < 4 ? "null" : R"("auto")";
    const TrainSettings settings = applied(batch_sizes(sizes[0], sizes[1], sizes[2]), ranks);
    EXPECT_EQ(settings.batches.batch_size, ranks * micro * turns);
    EXPECT_EQ(settings.execution.micro_batch_size, micro);
  }
}

TEST(DeepSpeedConfig, AutomaticBatchSizesComeFromTheFlagsOrFromTransformers) {
  const std::string_view unset = R"("auto")";
  EXPECT_EQ(applied(batch_sizes(unset, unset, unset), 3).batches.batch_size, 8);
  EXPECT_EQ(applied(batch_sizes(unset, unset, "2"), 3).batches.batch_size, 8 * 2 * 3);
  EXPECT_EQ(applied(batch_sizes(unset, "4", unset), 3).batches.batch_size, 4 * 3);
  const TrainSettings flagged{.batches = {.batch_size = 24}};
  const TrainSettings settings =
      applied(batch_sizes(unset, unset, "2"), 3, {"--batch-size"}, flagged);
  EXPECT_EQ(settings.batches.batch_size, 24);
  EXPECT_EQ(settings.execution.micro_batch_size, 4);
}

TEST(DeepSpeedConfig, WhatIsLeftOutComesFromAFlagOrElseFromDeepSpeed) {
  const std::string text = R"({"optimizer": {"type": "AdamW", "params": {"torch_adam": true}}})";
  const TrainSettings flagged{.precision = WeightFormat::bf16};
  const TrainSettings plain = applied(text, 1, {}, flagged);
  EXPECT_EQ(plain.precision, WeightFormat::f32);
  EXPECT_EQ(plain.schedule.learning_rate, 1e-3);
  EXPECT_EQ(plain.schedule.kind, ScheduleKind::constant);
  EXPECT_EQ(plain.optimizer.weight_decay, 0.01);

  const TrainSettings kept =
      applied(text, 1, {"--precision", "--lr", "--schedule", "--weight-decay"}, flagged);
  EXPECT_EQ(kept.precision, WeightFormat::bf16);
  EXPECT_EQ(describe(kept.schedule), describe(flagged.schedule));
  EXPECT_EQ(kept.optimizer.weight_decay, 0);
}

TEST(DeepSpeedConfig, StagesAreStrategiesAndFsdpIsStageThree) {
  const auto stage = [](int number) {
    return fmt::format(R"({{"zero_optimization": {{"stage": {}}}}})", number);
  };
  EXPECT_EQ(applied(stage(0)).execution.strategy, StrategyKind::ddp);
  EXPECT_EQ(applied(stage(2)).execution.strategy, StrategyKind::zero2);
  const TrainSettings fsdp{.execution = {.strategy = StrategyKind::fsdp}};
  EXPECT_EQ(applied(stage(3), 1, {"--strategy"}, fsdp).execution.strategy, StrategyKind::fsdp);
  EXPECT_THAT([&] { applied(stage(1), 1, {"--strategy"}, fsdp); },
              refuses_with("zero_optimization.stage is 1, but --strategy"));
}

TEST(DeepSpeedConfig, AFeatureThatIsOffNeedsNoImplementation) {
  const std::string text =
      R"({"amp": {"enabled": false, "opt_level": "O1"}, "bf16": {"enabled": true},
      "zero_optimization": {"zero_quantized_weights": false, "offload_param": {"device": "none"}}})";
  TrainSettings settings;
  EXPECT_THAT(apply_deepspeed_config({"ds.json", text}, 1, {}, settings), testing::IsEmpty());
  EXPECT_EQ(settings.precision, WeightFormat::bf16);
}

TEST(DeepSpeedConfig, RefusesByName) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"[]", "ds.json must hold a JSON object"},
      {"/*\n*/ {\n\"a\": }", "line 3"},
      {R"({"bf16": {}, "bf16": {}})", "appears twice"},
      {R"({"bf16": true})", "bf16 is true, but must be an object"},
      {R"({"gradient_cliping": 1})", "gradient_cliping is not a key"},
      {R"({"gradient_clipping": 2})", "--max-grad-norm says otherwise"},
      {R"({"train_batch_size": 2.5})", "whole number"},
      {batch_sizes("9", "2", "4"), "is not the batch of 9"},
      {R"({"amp": {"enabled": true}})", "amp is"},
      {R"({"zero_optimization": {"zero_quantized_gradients": true}})", "zero_quantized_gradients"},
      {R"({"optimizer": {"type": "Lamb"}})", R"(optimizer.type is "Lamb")"},
      {R"({"optimizer": {"type": "Adam", "params": {"amsgrad": true}}})", "params.amsgrad"},
      {R"({"optimizer": {"type": "Adam", "params": {"betas": [0.9]}}})", "two numbers"},
      {R"({"optimizer": {"type": "SGD", "params": {"nesterov": true}}})", "params.nesterov"},
      {R"({"scheduler": {"type": "OneCycle"}})", R"(scheduler.type is "OneCycle")"},
      {R"({"scheduler": {"type": "WarmupDecayLR"}})", "total_num_steps is missing"}};
  for (const auto& [text, cause] : cases) {
    EXPECT_THAT([&] { applied(text, 1, {"--max-grad-norm"}); }, refuses_with(cause));
  }
}

}  // namespace
}  // namespace shardlm
