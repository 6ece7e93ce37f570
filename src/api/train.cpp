#include <shardlm/train.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <array>

#include "api/boundary.h"
#include "comm/exchange.h"
#include "comm/mpi/mpi_group.h"
#include "model/families/family.h"
#include "model/parameters/fingerprint.h"
#include "runtime/output_folder.h"
#include "runtime/training.h"

namespace shardlm::v1 {
namespace {

void check_numbers(const TrainSettings& settings) {
  check_range("steps", settings.steps.value_or(1), 1, 1e12);
  check_range("epochs", settings.epochs, 1, 1e6);
  check_range("batch_size", settings.batch_size, 1, 1e7);
  check_range("max_length", settings.max_length.value_or(2), 2, 1e8);
  check_range("learning_rate", settings.learning_rate, 0, 1e6);
  check_range("lora_rank", settings.lora_rank.value_or(1), 1, 65536);
  check_range("save_every", settings.save_every, 0, 1e12);
  check_range("eval_fraction", settings.eval_fraction.value_or(0.5), 1e-9, 0.99);
  check_range("eval_every", settings.eval_every.value_or(0), 0, 1e12);
  check_range("dpo_beta", settings.dpo_beta.value_or(1), 1e-6, 1e6);
  check_range("patience", settings.patience.value_or(1), 1, 1e12);
}

void add_evaluation(const TrainSettings& settings, TrainingRequest& request) {
  if (!settings.eval_data.empty()) request.settings.eval_data = {settings.eval_data};
  request.settings.eval_fraction = settings.eval_fraction;
  request.settings.eval_every = settings.eval_every;
  request.settings.keeps_best = settings.keep_best;
  request.settings.patience = settings.patience;
  if (settings.eval_every) request.given.insert("--eval-every");
  if (settings.keep_best) request.given.insert("--keep-best");
  if (settings.patience) request.given.insert("--patience");
}

TrainingRequest request_of(const TrainSettings& settings) {
  if (settings.model.empty() && settings.adapter.empty())
    throw shardlm::InputError("model is empty; name a folder or a hub id");
  if (settings.data.empty()) throw shardlm::InputError("data is empty; name a file of rows");
  if (settings.output.empty()) throw shardlm::InputError("output is empty; name a folder");
  check_numbers(settings);

  TrainingRequest request{
      .settings = {.data = {settings.data},
                   .rows = {.max_length = settings.max_length},
                   .batches = {.batch_size = settings.batch_size, .seed = settings.seed},
                   .steps = settings.steps,
                   .epochs = settings.epochs,
                   .schedule = {.learning_rate = settings.learning_rate},
                   .execution = {.strategy = choose("strategy", settings.strategy, all_strategies)},
                   .save_every = settings.save_every},
      .lora_rank = settings.lora_rank,
      .lora_targets = settings.lora_targets,
      .lora_saved_modules = settings.lora_save_modules,
      .output = settings.output,
      .resume = settings.resume,
      .overwrite = settings.overwrite};
  request.check_output();
  add_evaluation(settings, request);
  if (!settings.model.empty()) request.model = settings.model;
  if (!settings.adapter.empty()) request.adapter = settings.adapter;
  if (!settings.lora_targets.empty()) request.given.insert("--lora-targets");
  if (!settings.lora_save_modules.empty()) request.given.insert("--lora-save-modules");
  request.settings.execution.same_bits = settings.same_bits;
  request.settings.dpo_beta = settings.dpo_beta;
  if (settings.weights) {
    request.weights = choose("weights", *settings.weights, public_formats);
    request.given.insert("--weights");
  }
  if (settings.precision) {
    request.precision = choose("precision", *settings.precision,
                               std::array{shardlm::WeightFormat::f32, shardlm::WeightFormat::bf16});
  }
  ColumnChoices& columns = request.settings.rows.columns;
  for (const auto& [ours, theirs] : settings.columns) {
    columns.rename(theirs, ours);
  }
  for (const std::string& name : settings.ignore_columns) {
    columns.ignored.insert(column_name(name));
  }
  return request;
}

std::string describe(const TrainingJob& job) {
  const shardlm::TrainSettings& settings = job.settings;
  const ModelSpec spec = read_model_spec(job.model_folder);
  const LoraSettings lora = settings.lora.value_or(LoraSettings());
  return fmt::format(
      "model {}, resume {}, strategy {}, precision {}, steps {}, epochs {}, batch_size {}, "
      "max_length {}, learning_rate {}, seed {}, lora_rank {}, save_every {}, overwrite {}, "
      "columns {}, ignore_columns {}, lora_targets {}, lora_save_modules {}, adapter {}, "
      "eval_data {}, eval_fraction {}, eval_every {}, keep_best {}, patience {}, "
      "weights {}, same_bits {}, dpo_beta {}",
      describe_model(spec, *open_checkpoint(job.model_folder, spec)), job.resume,
      name_of(settings.execution.strategy), name_of(settings.precision), settings.steps.value_or(0),
      settings.epochs, settings.batches.batch_size, settings.rows.max_length.value_or(0),
      settings.schedule.learning_rate, settings.batches.seed, lora.rank, settings.save_every,
      job.overwrite, settings.rows.columns.renamed, settings.rows.columns.ignored, lora.targets,
      lora.saved_modules, describe_starting_adapter(spec, lora), !settings.eval_data.empty(),
      settings.eval_fraction.value_or(0), settings.eval_every.value_or(-1), settings.keeps_best,
      settings.patience.value_or(0), name_of(settings.base_format.value_or(settings.precision)),
      settings.execution.same_bits.value_or(settings.lora.has_value()),
      settings.dpo_beta.value_or(0));
}

// Communicating while computing takes a second thread into MPI.
bool may_overlap(Communicator& communicator) {
  int level = MPI_THREAD_SINGLE;
  check_mpi(MPI_Query_thread(&level));
  return std::ranges::min(all_gather_values(communicator, level)) >= MPI_THREAD_SERIALIZED;
}

void train_on(Communicator& communicator, const TrainSettings& settings) {
  const BorrowedThread thread(settings.ranks.place);
  const OpenedRank opened = open_rank(communicator, settings.ranks);
  const Console& console = opened.rank.console;
  TrainingJob job;
  std::string description;
  agree_after_download(communicator, [&] {
    job = request_of(settings).find_job(console);
    description = describe(job);
  });
  check_same_settings(communicator, description);
  if (!may_overlap(communicator)) job.settings.execution.overlap = false;
  std::unique_ptr<FolderLock> lock;
  agree(communicator, [&] {
    if (communicator.rank() != 0) return;
    lock = claim_output(job, console);
    note_training_caveats(job, console);
  });

  const auto on_step = [&](const shardlm::StepReport& report) {
    if (!settings.on_step) return;
    call_back("on_step", [&] {
      settings.on_step({report.step, report.total_steps, report.loss, report.grad_norm,
                        report.learning_rate, report.eval_loss});
    });
  };
  run_training(opened.rank, job, {.on_notice = console.on_notice(), .on_step = on_step});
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
