// Fine-tunes a model over the ranks, as `shardlm train` does.
#pragma once

#include <mpi.h>

#include <shardlm/export.h>
#include <shardlm/generate.h>
#include <shardlm/ranks.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardlm::v1 {

enum class Strategy { ddp, zero1, zero2, zero3, fsdp };

enum class Precision { f32, bf16 };

struct StepReport {
  // From 1.
  int64_t step = 0;
  int64_t total_steps = 0;
  // The mean over the update's targets or pairs, before the update.
  double loss = 0;
  // Before clipping.
  double grad_norm = 0;
  double learning_rate = 0;
  // After the update, on the steps that evaluate.
  std::optional<double> eval_loss{};
};

// The defaults, and all that has no member here, are those of `shardlm train`.
struct TrainSettings {
  // A Hugging Face folder, or a hub id, which is downloaded if need be.
  std::string model{};
  // Rows of text, JSON Lines, JSON, CSV or Parquet: a file, a folder of shards, or a pattern.
  std::filesystem::path data{};
  // For the result, the checkpoint and the metrics. It must be new or empty, unless `resume` or
  // `overwrite` is set. It is locked against a second run.
  std::filesystem::path output{};
  bool resume = false;

  Strategy strategy = Strategy::ddp;
  // Unset: bf16 for a bf16 checkpoint, else f32.
  std::optional<Precision> precision{};
  RankSettings ranks{};

  // The updates of the whole run, across resumes. Unset: as many as `epochs` take.
  std::optional<int64_t> steps{};
  int64_t epochs = 1;
  // The rows of one update, over all ranks.
  int64_t batch_size = 8;
  // Longer rows are cut. Unset: the model's context, at most 2,048.
  std::optional<int64_t> max_length{};
  double learning_rate = 5e-5;
  uint64_t seed = 42;
  // Trains a LoRA adapter of this rank, not the whole model.
  std::optional<int64_t> lora_rank{};
  // Steps between checkpoints, besides those that are saved by the clock and at the end.
  int64_t save_every = 0;

  // Called after each update, on rank 0. If it throws, all ranks save and then throw Error.
  std::function<void(const StepReport& report)> on_step{};

  // Replaces an earlier run in `output`.
  bool overwrite = false;
  // From our name for a column to the data's, as in {{"prompt", "question"}}.
  std::map<std::string, std::string> columns{};
  // Columns, or fields of messages, to leave out on purpose.
  std::vector<std::string> ignore_columns{};
  // With lora_rank: the modules to adapt (empty: the layers' projections), and those to train
  // whole.
  std::vector<std::string> lora_targets{};
  std::vector<std::string> lora_save_modules{};
  // The folder of an adapter to go on training. `model` may then be empty, for the adapter's base.
  std::filesystem::path adapter{};

  // Rows to evaluate on, or else a part of `data` to hold out for that.
  std::filesystem::path eval_data{};
  std::optional<double> eval_fraction{};
  // Steps between evaluations. 0: only at the end.
  std::optional<int64_t> eval_every{};
  // Exports the step with the lowest eval loss, not the last.
  bool keep_best = false;
  // Ends the run after so many evaluations with no improvement.
  std::optional<int64_t> patience{};

  // Of an adapter's frozen base. Unset: as stored.
  std::optional<WeightFormat> weights{};
  // The same result to the last bit on any ranks. Unset: on for an adapter on CPUs.
  std::optional<bool> same_bits{};
  // For rows with "chosen" and "rejected". Unset: 0.1.
  std::optional<double> dpo_beta{};
};

// Collective. It works on a copy of `communicator`, so the caller's own messages are safe.
SHARDLM_API void train(MPI_Comm communicator, const TrainSettings& settings);

}  // namespace shardlm::v1
