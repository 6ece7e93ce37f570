#include <shardlm/train.h>

#include <algorithm>
#include <array>

#include "api/boundary.h"
#include "api/member.h"
#include "comm/exchange.h"
#include "comm/mpi/mpi_group.h"
#include "model/export/export.h"
#include "model/parameters/fingerprint.h"
#include "train/checkpoint/checkpoint.h"
#include "train/log/run_log.h"
#include "train/trainable.h"
#include "train/trainer.h"

namespace shardlm::v1 {
namespace {

namespace fs = std::filesystem;

void check_numbers(const TrainSettings& settings) {
  check_range("steps", settings.steps.value_or(1), 1, 1e12);
  check_range("epochs", settings.epochs, 1, 1e6);
  check_range("batch_size", settings.batch_size, 1, 1e7);
  check_range("max_length", settings.max_length.value_or(2), 2, 1e8);
  check_range("learning_rate", settings.learning_rate, 0, 1e6);
  check_range("lora_rank", settings.lora_rank.value_or(1), 1, 65536);
  check_range("save_every", settings.save_every, 0, 1e12);
}

shardlm::TrainSettings for_engine(const TrainSettings& settings, const ModelSpec& spec) {
  if (settings.data.empty()) throw shardlm::InputError("data is empty; name a file of rows");
  if (settings.output.empty()) throw shardlm::InputError("output is empty; name a folder");
  check_numbers(settings);

  const Precision stored = spec.stored_dtype == DType::bf16 ? Precision::bf16 : Precision::f32;
  shardlm::TrainSettings engine{
      .precision = choose("precision", settings.precision.value_or(stored),
                          std::array{shardlm::WeightFormat::f32, shardlm::WeightFormat::bf16}),
      .data = {settings.data},
      .rows = {.max_length = settings.max_length},
      .batches = {.batch_size = settings.batch_size, .seed = settings.seed},
      .steps = settings.steps,
      .epochs = settings.epochs,
      .schedule = {.learning_rate = settings.learning_rate},
      .execution = {.strategy = choose("strategy", settings.strategy, all_strategies)},
      .save_every = settings.save_every};
  if (const std::optional<int64_t> rank = settings.lora_rank) {
    engine.lora = {.rank = *rank, .alpha = 2.0 * static_cast<double>(*rank)};
  }
  return engine;
}

std::string describe(const TrainingJob& job) {
  const shardlm::TrainSettings& settings = job.settings;
  const ModelSpec spec = read_trainable_spec(job.model_folder);
  return fmt::format(
      "model {}, resume {}, strategy {}, precision {}, steps {}, epochs {}, batch_size {}, "
      "max_length {}, learning_rate {}, seed {}, lora_rank {}, save_every {}",
      describe_model(spec, *open_checkpoint(job.model_folder, spec)), job.resume,
      name_of(settings.execution.strategy), name_of(settings.precision), settings.steps.value_or(0),
      settings.epochs, settings.batches.batch_size, settings.rows.max_length.value_or(0),
      settings.schedule.learning_rate, settings.batches.seed,
      settings.lora ? settings.lora->rank : 0, settings.save_every);
}

// Communicating while computing takes a second thread into MPI.
bool may_overlap(Communicator& communicator) {
  int level = MPI_THREAD_SINGLE;
  check_mpi(MPI_Query_thread(&level));
  return std::ranges::min(all_gather_values(communicator, level)) >= MPI_THREAD_SERIALIZED;
}

// A run that has no checkpoint yet has written only its metrics, so all else is someone's own.
void prepare_output(const TrainingJob& job) {
  const fs::path& output = *job.output;
  check_export_folder(job.model_folder, output);
  std::error_code error;
  fs::create_directories(output, error);
  if (error) {
    throw shardlm::InputError("{} cannot be made a folder: {}", output.string(), error.message());
  }
  if (!job.resume && !fs::is_empty(output)) {
    throw shardlm::InputError("{} is not empty. Resume the run there, or pick another folder",
                              output.string());
  }
  if (has_checkpoint(output)) return;
  for (const fs::directory_entry& entry : fs::directory_iterator(output)) {
    const std::string name = entry.path().filename();
    if (is_export_file(name) || (name == metrics_name && !holds_only_metrics(entry.path()))) {
      throw shardlm::InputError(
          "{} has no checkpoint, and a new run would replace its {}. Pick another folder",
          output.string(), name);
    }
  }
}

void train_on(Communicator& communicator, const TrainSettings& settings) {
  const Member member(communicator, settings.ranks);
  TrainingJob job{
      .model_folder = find_model_together(communicator, settings.model, read_trainable_spec),
      .model_name = settings.model,
      .output = settings.output,
      .resume = settings.resume};
  std::string description;
  agree(communicator, [&] {
    job.settings = for_engine(settings, read_trainable_spec(job.model_folder));
    description = describe(job);
  });
  check_same_settings(communicator, description);
  if (!may_overlap(communicator)) job.settings.execution.overlap = false;
  agree(communicator, [&] {
    if (communicator.rank() == 0) prepare_output(job);
  });

  const auto on_step = [&](const shardlm::StepReport& report) {
    if (!settings.on_step) return;
    call_back("on_step", [&] {
      settings.on_step(
          {report.step, report.total_steps, report.loss, report.grad_norm, report.learning_rate});
    });
  };
  shardlm::train(job, communicator, *member.device, member.shares, {.on_step = on_step});
}

}  // namespace

void train(MPI_Comm communicator, const TrainSettings& settings) {
  std::unique_ptr<Communicator> ranks;
  try {
    ranks = join(communicator, settings.ranks);
    train_on(*ranks, settings);
  } catch (...) {
    const std::exception_ptr error = public_error(ranks.get());
    if (is_shared_error(ranks.get())) ranks.reset();
    std::rethrow_exception(error);
  }
}

}  // namespace shardlm::v1
