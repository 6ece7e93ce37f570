#include "train/data/run_data.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "formats/data/data_paths.h"

namespace shardlm {
namespace {

// Calls `visit` with the rows of each record that has targets.
template <class Visit>
void for_each_learned_record(std::span<const RowSummary> rows, const Visit& visit) {
  for (Range record; record.end < std::ssize(rows);) {
    record.begin = record.end;
    bool has_targets = false;
    do {
      has_targets = has_targets || rows[record.end].targets > 0;
      ++record.end;
    } while (record.end < std::ssize(rows) && rows[record.end].continues_record);
    if (has_targets) visit(record);
  }
}

std::vector<bool> choose_held_out_rows(const CheckedData& data, double fraction, uint64_t seed) {
  const std::vector<RowSummary>& rows = data.summary.rows;
  int64_t records = 0;
  for_each_learned_record(rows, [&](Range /*record*/) { ++records; });
  if (records < 2) {
    throw InputError("{}: --eval-fraction needs at least 2 rows with targets, but there {}",
                     data.name, records == 0 ? "are none" : "is 1");
  }
  int64_t wanted =
      std::clamp<int64_t>(std::llround(fraction * static_cast<double>(records)), 1, records - 1);

  // Selection sampling, on numbers that the standard fixes. A resumed run depends on the choice, so
  // it can never change.
  std::seed_seq seeds{seed, seed >> 32U};
  std::mt19937_64 engine(seeds);
  std::vector<bool> is_held_out(rows.size());
  for_each_learned_record(rows, [&](Range record) {
    if (std::cmp_less(engine() % static_cast<uint64_t>(records--), wanted)) {
      std::fill(is_held_out.begin() + record.begin, is_held_out.begin() + record.end, true);
      --wanted;
    }
  });
  return is_held_out;
}

void leave_out(std::vector<bool> rows, CheckedData& data) {
  data.is_left_out = std::move(rows);
  data.totals = {};
  for (size_t row = 0; row < data.is_left_out.size(); ++row) {
    if (!data.is_left_out[row]) data.totals.add(data.summary.rows[row]);
  }
}

CheckedData hold_out(double fraction, uint64_t seed, CheckedData& training) {
  std::vector<bool> rows = choose_held_out_rows(training, fraction, seed);
  CheckedData held_out = training;
  held_out.name += ", held out";
  held_out.is_saved = true;
  leave_out(rows, training);
  rows.flip();
  leave_out(std::move(rows), held_out);
  return held_out;
}

// As with one folder for both, which turns out to have no test split.
void note_shared_file(const TrainSettings& settings, const Notify& notify) {
  std::set<std::filesystem::path> trained;
  for (const DataPaths::File& file : find_data_files(settings.data, DataUse::training).files) {
    trained.insert(weakly_canonical(file.path));
  }
  for (const DataPaths::File& file :
       find_data_files(settings.eval_data, DataUse::evaluation).files) {
    if (!notify || !trained.contains(weakly_canonical(file.path))) continue;
    notify(fmt::format(
        "--eval-data: {} is also trained on, so its loss is not a held-out one. --eval-fraction "
        "holds rows out",
        file.path.string()));
    return;
  }
}

}  // namespace

RunData check_run_data(const TrainingJob& job, const ModelSpec& spec, Strategy* strategy,
                       const Notify& notify) {
  const TrainSettings& settings = job.settings;
  RunData data{check_data(job, spec, DataUse::training, strategy, notify)};
  if (!settings.eval_data.empty()) {
    data.evaluation = check_data(job, spec, DataUse::evaluation, strategy, notify);
    if (strategy == nullptr || strategy->is_main_worker()) note_shared_file(settings, notify);
  }
  agree_if_ranks(strategy, [&] {
    if (data.evaluation) require_same_kind(*data.training.dataset, *data.evaluation->dataset);
    if (!settings.eval_fraction) return;
    data.evaluation = hold_out(*settings.eval_fraction, settings.batches.seed, data.training);
  });
  return data;
}

}  // namespace shardlm
