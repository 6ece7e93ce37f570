#include "train/objectives/start_losses.h"

#include <fmt/format.h>

#include "base/checksum.h"
#include "base/error.h"
#include "base/stopwatch.h"
#include "formats/files/binary_file.h"
#include "formats/files/durable_file.h"
#include "model/parameters/fingerprint.h"
#include "train/checkpoint/checkpoint.h"

namespace shardlm {
namespace {

using SequenceLoss = Objective::SequenceLoss;

constexpr double start_losses_pause_s = 30;

// The file is a checksum, and then the losses as they are in memory.
class StartLossFile {
 public:
  StartLossFile(std::filesystem::path path, const std::string& description)
      : path_(std::move(path)), key_(checksum_of(std::as_bytes(std::span(description)))) {}

  // None if it is missing or damaged, or of another model or other rows.
  std::vector<SequenceLoss> read() const {
    try {
      const BinaryFile file(path_);
      uint64_t checksum = 0;
      file.read(0, std::as_writable_bytes(std::span(&checksum, 1)));
      std::vector<SequenceLoss> losses((file.size_bytes() - sizeof(checksum)) /
                                       sizeof(SequenceLoss));
      file.read(sizeof(checksum), std::as_writable_bytes(std::span(losses)));
      if (checksum_of(std::as_bytes(std::span(losses)), key_) == checksum) return losses;
      return {};
    } catch (const InputError&) {
      return {};
    }
  }

  void write(std::span<const SequenceLoss> losses, const Notify& notify) const {
    try {
      const uint64_t checksum = checksum_of(std::as_bytes(losses), key_);
      create_folder_durably(path_.parent_path());
      DurableFile file(path_);
      file.write(std::as_bytes(std::span(&checksum, 1)));
      file.write(std::as_bytes(losses));
      file.publish();
    } catch (const WriteError& error) {
      notify(fmt::format("{}. A resumed run will score its pairs again", error.what()));
    }
  }

 private:
  std::filesystem::path path_;
  uint64_t key_;
};

// A checkpoint knows its model by a sample, which a light fine-tune may leave as it was.
uint64_t checksum_of_weights(const StartModel& model) {
  uint64_t checksum = 0;
  std::vector<std::byte> bytes;
  for (const Parameter& parameter : model.spec.parameters) {
    const int64_t row_bytes = parameter.columns * size_of(model.parameters.dtype(parameter));
    const int64_t step = divide_up(4 * mebibyte, row_bytes);
    for (int64_t first = 0; first < parameter.rows; first += step) {
      const Range rows{first, std::min(parameter.rows, first + step)};
      bytes.resize(rows.size() * row_bytes);
      model.parameters.read_rows(parameter, rows, bytes);
      checksum = checksum_of(bytes, checksum);
    }
  }
  return checksum;
}

// `before_each` is told how many of the batches are behind it.
void score_missing(Strategy& strategy, const UpcomingBatches& batches,
                   const std::function<void(int64_t batches)>& before_each) {
  for (int64_t step = batches.steps.begin; step < batches.steps.end; ++step) {
    const std::vector<Example> examples = batches.data.order().batch(step);
    if (!batches.runner.objective().lacks_reference(examples)) continue;
    before_each(step - batches.steps.begin);
    BatchTokens batch;
    strategy.agree([&] { batch = batches.runner.read(examples); });
    batches.runner.find_references(batch);
  }
}

}  // namespace

void find_start_losses(Strategy& strategy, std::span<const UpcomingBatches> work,
                       const StartModel& model, const std::optional<std::filesystem::path>& output,
                       const Notify& notify) {
  std::string description;
  on_main_worker(strategy, [&] {
    description = fmt::format("{} {} {}", describe_model(model.spec, model.parameters),
                              checksum_of_weights(model), name_of(model.precision));
  });
  int64_t total = 0;
  for (const UpcomingBatches& batches : work) {
    description += ", " + batches.data.fingerprint();
    total += batches.steps.size();
  }
  bool is_loaded = false;
  int64_t done = 0;
  Stopwatch since_saved;
  for (const UpcomingBatches& batches : work) {
    Objective& objective = batches.runner.objective();
    const char* name = &batches == work.data() ? "data.start-losses" : "eval-data.start-losses";
    const StartLossFile file(checkpoints_in(output.value_or("")) / name, description + name);
    const bool has_file = output && strategy.is_main_worker();
    objective.add_references(gather_values<SequenceLoss>(
        strategy, has_file ? file.read() : std::vector<SequenceLoss>()));

    score_missing(strategy, batches, [&](int64_t batch) {
      const bool is_first = !std::exchange(is_loaded, true);
      if (is_first) model.load();
      if (!is_first && since_saved.seconds() < start_losses_pause_s) return;
      since_saved.lap();
      notify(fmt::format("scoring the pairs with the starting model: {} of {} batches",
                         done + batch, total));
      if (has_file && !is_first) file.write(objective.references(), notify);
    });
    if (has_file && is_loaded) file.write(objective.references(), notify);
    done += batches.steps.size();
  }
}

}  // namespace shardlm
