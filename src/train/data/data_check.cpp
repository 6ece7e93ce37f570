#include "train/data/data_check.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <numeric>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/split.h"
#include "device/cpu/thread_team.h"
#include "train/data/batches.h"

namespace shardlm {
namespace {

// Fewer rows, or passages, are mostly checked in a moment.
constexpr int64_t long_check = 2000;
constexpr std::chrono::seconds least_progress_pause{2};
constexpr std::chrono::seconds longest_progress_pause{30};
// The check goes in rounds, so that a bad row is reported soon, and no rank waits long for another.
constexpr int64_t round_items_per_thread = 256;

class DataCheck {
 public:
  DataCheck(const TrainingJob& job, DataUse use, Strategy* strategy, const Notify& notify)
      : job_(job),
        use_(use),
        paths_(use == DataUse::training ? job.settings.data : job.settings.eval_data),
        strategy_(strategy),
        rank_(strategy == nullptr ? 0 : strategy->rank()),
        notify_(rank_ == 0 ? notify : Notify()),
        team_(job.checking_threads) {
    for (const std::filesystem::path& path : paths_)
      name_ += (name_.empty() ? "" : ", ") + path.string();
  }

  CheckedData run(const ModelSpec& spec) {
    const std::shared_ptr<Dataset> data = open(spec);
    CheckedData checked{.name = name_, .dataset = data};
    DataSummary& summary = checked.summary;
    checked.is_saved = recall(*data, spec, summary);
    if (!checked.is_saved) {
      summary.passage_tokens = share_out<int32_t>(
          data->passage_count(), "passages",
          [&](int64_t passage, auto& counts) { counts.push_back(data->count_passage(passage)); });
    }
    together([&] { data->set_passage_tokens(summary.passage_tokens); });
    if (!checked.is_saved) {
      summary.rows = share_out<RowSummary>(data->size(), "rows", [&](int64_t record, auto& rows) {
        for (const TokenRow& row : data->rows(record))
          rows.push_back(row.summary);
      });
    }
    for (const RowSummary& row : summary.rows)
      checked.totals.add(row);
    together([&] { tell_surprises(checked.totals); });
    return checked;
  }

 private:
  using Clock = std::chrono::steady_clock;

  void together(const std::function<void()>& work) const { agree_if_ranks(strategy_, work); }

  template <class Value>
  std::vector<Value> gather(std::vector<Value> own) const {
    return strategy_ == nullptr ? own : gather_values<Value>(*strategy_, own);
  }

  void tell(const std::string& notice) const {
    if (notify_) notify_(notice);
  }

  std::shared_ptr<Dataset> open(const ModelSpec& spec) {
    DataPaths found;
    Unpacking unpacking{.on_progress = [&](const std::filesystem::path& file, int64_t bytes) {
      if (!is_progress_due()) return;
      tell(fmt::format("unpacking {}: {} MiB so far", file.string(), bytes / mebibyte));
    }};
    together([&] {
      found = find_data_files(paths_, use_);
      for (const std::string& notice : found.notices)
        tell(notice);
      if (std::ranges::any_of(found.files, is_packed, &DataPaths::File::path)) {
        unpacking.spool = std::make_shared<Spool>();
      }
    });
    Spool* spool = unpacking.spool.get();
    const auto addresses =
        gather(std::vector{spool != nullptr ? spool->address() : Spool::Address()});
    std::shared_ptr<Dataset> data;
    together([&] {
      if (spool != nullptr) spool->share_first_of(addresses);
      if (spool != nullptr && spool->is_in_memory()) {
        tell(fmt::format(
            "{}: is unpacked into {}, which takes up memory. Set TMPDIR to a folder on a disk",
            name_, spool->folder().string()));
      }
      data = index_dataset(found, job_.model_folder, spec, job_.settings.rows, unpacking);
      check_batch_settings(*data, job_.settings.batches);
    });
    return data;
  }

  // Unless every rank has it, all check again.
  bool recall(const Dataset& data, const ModelSpec& spec, DataSummary& summary) const {
    if (strategy_ == nullptr || !job_.output) return false;
    std::optional<DataSummary> saved;
    together([&] {
      summary.key = summary_key(data, job_.model_folder, spec, job_.settings.rows);
      saved = read_summary(summary_file_in(*job_.output, use_), summary.key);
    });
    if (std::ranges::min(gather(std::vector{saved ? 1 : 0})) == 0 || !saved) return false;
    summary = std::move(*saved);
    return true;
  }

  // What `find(item, values)` adds for each item, in the items' order.
  template <class Value, class Find>
  std::vector<Value> share_out(int64_t total, std::string_view unit, const Find& find) {
    const std::vector<int64_t> totals = gather(std::vector{total});
    together([&] {
      if (total == totals.front()) return;
      throw InputError(
          "{}: rank 0 finds {} {}, but rank {} finds {}. Give every host the same file", name_,
          totals.front(), unit, rank_, total);
    });
    const std::vector<double> threads = gather(std::vector{static_cast<double>(team_.size())});
    const int64_t round_items =
        round_items_per_thread * static_cast<int64_t>(std::reduce(threads.begin(), threads.end()));
    std::vector<Value> all;
    all.reserve(total);
    for (int64_t first = 0; first < total; first += round_items) {
      const Range share =
          Split::weighted(std::min(round_items, total - first), threads).share(rank_);
      std::vector<Value> own;
      together([&] {
        if (first == 0 ? total >= long_check : is_progress_due()) {
          last_shown_ = Clock::now();
          tell(fmt::format("checking {}: {} of {} {}", name_, first, total, unit));
        }
        own = on_threads<Value>({first + share.begin, first + share.end}, find);
      });
      const std::vector<Value> round = gather(std::move(own));
      all.insert(all.end(), round.begin(), round.end());
    }
    return all;
  }

  template <class Value, class Find>
  std::vector<Value> on_threads(Range items, const Find& find) {
    std::vector<std::vector<Value>> found(items.size());
    std::vector<std::exception_ptr> errors(items.size());
    // Naming a row's line reads the file up to there, so only the first errors are worth finding.
    std::atomic<int64_t> first_error = items.size();
    team_.for_each(items.size(), [&](int64_t index) {
      if (index > first_error) return;
      try {
        find(items.begin + index, found[index]);
      } catch (...) {
        errors[index] = std::current_exception();
        first_error = index;
      }
    });
    std::vector<Value> values;
    for (int64_t index = 0; index < items.size(); ++index) {
      if (errors[index]) std::rethrow_exception(errors[index]);
      values.insert(values.end(), found[index].begin(), found[index].end());
    }
    return values;
  }

  // Every few seconds.
  bool is_progress_due() {
    const Clock::time_point now = Clock::now();
    const auto pause = std::clamp<Clock::duration>((now - start_) / 20, least_progress_pause,
                                                   longest_progress_pause);
    if (now - last_shown_ < pause) return false;
    last_shown_ = now;
    return true;
  }

  void tell_surprises(const DataTotals& totals) const {
    if (totals.added_rows > 0) {
      tell(fmt::format(
          "{}: the chat template writes earlier replies otherwise than they are learned, so they "
          "get rows of their own: {} in place of {}",
          name_, totals.rows, totals.rows - totals.added_rows));
    }
    if (totals.spells_control_tokens) {
      tell(fmt::format(
          "{}: some text spells a control token, and is learned as text. Outside conversations, "
          "--raw-text makes it that token",
          name_));
    }
  }

  const TrainingJob& job_;
  DataUse use_;
  std::span<const std::filesystem::path> paths_;
  Strategy* strategy_;
  int rank_;
  Notify notify_;
  std::string name_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_shown_ = start_;
  ThreadTeam team_;
};

}  // namespace

void DataTotals::add(const RowSummary& row) {
  ++rows;
  cut_rows += row.was_cut ? 1 : 0;
  rows_without_targets += row.targets == 0 ? 1 : 0;
  tokens += row.tokens;
  targets += row.targets;
  added_rows += row.continues_record && row.source != RowSource::pair ? 1 : 0;
  spells_control_tokens |= row.spells_control_token;
  sources.set(static_cast<size_t>(row.source));
}

void agree_if_ranks(Strategy* strategy, const std::function<void()>& work) {
  if (strategy == nullptr) {
    work();
  } else {
    strategy->agree(work);
  }
}

CheckedData check_data(const TrainingJob& job, const ModelSpec& spec, DataUse use,
                       Strategy* strategy, const Notify& notify) {
  return DataCheck(job, use, strategy, notify).run(spec);
}

}  // namespace shardlm
