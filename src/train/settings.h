// Everything that describes a training run. The defaults are those of transformers' Trainer,
// except for the single epoch.
#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "device/storage.h"
#include "model/adapters/lora.h"
#include "train/data/data_settings.h"
#include "train/schedule.h"

namespace shardlm {

enum class StrategyKind { ddp, zero1, zero2, zero3, fsdp };

constexpr std::array all_strategies{StrategyKind::ddp, StrategyKind::zero1, StrategyKind::zero2,
                                    StrategyKind::zero3, StrategyKind::fsdp};

constexpr std::string_view name_of(StrategyKind kind) {
  constexpr std::array<std::string_view, 5> names{"ddp", "zero1", "zero2", "zero3", "fsdp"};
  return names.at(static_cast<size_t>(kind));
}

// How the work is done. None of it changes the result beyond rounding, so a resumed run may differ.
struct ExecutionSettings {
  StrategyKind strategy = StrategyKind::ddp;
  // The most rows that a rank takes at a time. Unset: as many as fit a budget of tokens.
  std::optional<int64_t> micro_batch_size;
  // Keeps only each block's input, and runs the block again for its gradients.
  bool recompute = false;
  // With sharded parameters, keeps a gathered block until its gradients are done.
  bool keep_gathered = false;
  // Communicates on a thread of its own. Unset: wherever that does not take a core from compute.
  std::optional<bool> overlap;
  // Adds gradients on a grid, so that nothing else here, nor the ranks, changes a bit. Unset:
  // wherever that costs little.
  std::optional<bool> same_bits;
};

enum class OptimizerKind { adamw, sgd };

constexpr std::string_view name_of(OptimizerKind kind) {
  return kind == OptimizerKind::adamw ? "adamw" : "sgd";
}

struct OptimizerSettings {
  OptimizerKind kind = OptimizerKind::adamw;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double momentum = 0;
  double weight_decay = 0;
  // False makes AdamW plain Adam, which adds the decay to the gradient as SGD always does.
  bool decouples_decay = true;
  // Whether biases and norms' weights decay too.
  bool decays_vectors = false;
  // 0: no clipping.
  double max_grad_norm = 1;
};

constexpr double default_dpo_beta = 0.1;

struct TrainSettings {
  // The precision of the products. Master weights, gradients and optimizer state are always f32.
  WeightFormat precision = WeightFormat::f32;
  // Starts from random weights, so the model's folder needs none.
  bool from_scratch = false;
  std::optional<LoraSettings> lora;
  // Of the matrices that an adapter leaves frozen, if they are quantized. A coded format stands for
  // a GGUF file's own types.
  std::optional<WeightFormat> base_format;
  // Only for rows of preferences. Unset: default_dpo_beta.
  std::optional<double> dpo_beta;
  // What the routers' balancing loss is multiplied by. 0: it is left out.
  double balancing_coefficient = 0;

  // The rows of several files follow each other.
  std::vector<std::filesystem::path> data;
  std::vector<std::filesystem::path> eval_data;
  // In the place of that, this part of the data is held out.
  std::optional<double> eval_fraction;
  RowSettings rows;
  BatchSettings batches;

  // The updates of the whole run, across resumes. Unset: as many as `epochs` take.
  std::optional<int64_t> steps;
  int64_t epochs = 1;
  OptimizerSettings optimizer;
  ScheduleSettings schedule;
  ExecutionSettings execution;

  // In steps. Both also happen at the end; 0 means only then.
  int64_t save_every = 0;
  // Unset: 0, unless rows are held out or the eval loss decides something.
  std::optional<int64_t> eval_every;
  // Besides those, as often as takes little of the run's time.
  bool saves_by_clock = true;
  // The export is that of the step with the lowest eval loss.
  bool keeps_best = false;
  // The run ends after so many evaluations in a row that are no better than the best.
  std::optional<int64_t> patience;
};

}  // namespace shardlm
