#include "train/data/data_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace shardlm {
namespace {

// Fewer rows, or passages, are mostly checked in a moment.
constexpr int64_t long_check = 2000;
constexpr std::chrono::seconds least_progress_pause{2};
constexpr std::chrono::seconds longest_progress_pause{30};

}  // namespace

DataCheck::DataCheck(std::span<const std::filesystem::path> files, Notify notify)
    : files_(files.begin(), files.end()), notify_(std::move(notify)) {}

std::string DataCheck::name() const {
  std::string names;
  for (const std::filesystem::path& file : files_) {
    names += (names.empty() ? "" : ", ") + file.string();
  }
  return names;
}

std::unique_ptr<Dataset> DataCheck::open(const std::filesystem::path& model_folder,
                                         const ModelSpec& spec, const RowSettings& settings) {
  return open_dataset(files_, model_folder, spec, settings,
                      [&](int64_t done, int64_t total) { show_progress(done, total, "passages"); });
}

void DataCheck::show_progress(int64_t done, int64_t total, std::string_view unit) {
  if (!notify_) return;
  const Clock::time_point now = Clock::now();
  const auto pause = std::clamp<Clock::duration>((now - start_) / 20, least_progress_pause,
                                                 longest_progress_pause);
  if (done == 0 ? total < long_check : now - last_shown_ < pause) return;
  last_shown_ = now;
  notify_(fmt::format("checking {}: {} of {} {}", name(), done, total, unit));
}

void DataCheck::add(const RowSummary& row) {
  ++totals_.rows;
  totals_.cut_rows += row.was_cut ? 1 : 0;
  totals_.rows_without_targets += row.targets == 0 ? 1 : 0;
  totals_.tokens += row.tokens;
  totals_.targets += row.targets;
  totals_.added_rows += row.continues_record && row.source != RowSource::pair ? 1 : 0;
  totals_.spells_control_tokens |= row.spells_control_token;
  totals_.sources.set(static_cast<size_t>(row.source));
}

void DataCheck::finish() const {
  if (!notify_) return;
  if (totals_.added_rows > 0) {
    notify_(fmt::format(
        "{}: the chat template writes earlier replies otherwise than they are learned, so they get "
        "rows of their own: {} in place of {}",
        name(), totals_.rows, totals_.rows - totals_.added_rows));
  }
  if (totals_.spells_control_tokens) {
    notify_(fmt::format(
        "{}: some text spells a control token, and is learned as text. Outside conversations, "
        "--raw-text makes it that token",
        name()));
  }
}

}  // namespace shardlm
