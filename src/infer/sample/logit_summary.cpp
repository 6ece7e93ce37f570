#include "infer/sample/logit_summary.h"

#include <algorithm>
#include <utility>

#include "device/arena.h"
#include "device/logit_blocks.h"

namespace shardlm {
namespace {

TopCandidates lay_out_results(Arena& arena, int64_t rows, int64_t count) {
  return {.ids = arena.take(DType::i32, rows, count),
          .values = arena.take(DType::f32, rows, count),
          .log_sums = arena.take(DType::f32, rows, 1)};
}

Buffer allocate_results(Device& device, int64_t rows) {
  Arena arena(nullptr);
  lay_out_results(arena, rows, max_candidates);
  return device.allocate(arena.used_bytes(), MemoryUse::dense);
}

// The best few ids and logits, the block sums, the log-sum and the picked logit.
int64_t report_width(Range columns, int64_t count) {
  if (columns.empty()) return 0;
  return (2 * std::min(count, columns.size())) + (2 * divide_up(columns.size(), logit_block)) + 2;
}

}  // namespace

LogitSummary::LogitSummary(Device& device, Queue& queue, Communicator& ranks, Tensor logits,
                           Split columns)
    : queue_(queue),
      ranks_(ranks),
      logits_(logits),
      columns_(std::move(columns)),
      is_shared_work_(is_shared_work(device, columns_)),
      device_memory_(allocate_results(device, logits.rows)),
      ids_(logits.rows * max_candidates),
      values_(logits.rows * max_candidates),
      log_sums_(logits.rows),
      picked_(logits.rows),
      report_widths_(ranks.size()) {}

bool LogitSummary::is_shared_work(const Device& device, const Split& columns) {
  for (int rank = 0; rank < columns.parts(); ++rank) {
    const Range own = columns.share(rank);
    if (!own.empty() && own.begin % logit_block != 0) return false;
  }
  return device.is_host() && columns.parts() > 1;
}

void LogitSummary::make(int64_t count, std::span<const int32_t> requested_ids) {
  count_ = count;
  if (is_shared_work_) {
    make_together(requested_ids);
    gather_whole_rows(requested_ids);
  } else {
    make_alone(requested_ids);
  }
}

std::vector<Candidate> LogitSummary::best(int64_t row, int64_t count) const {
  std::vector<Candidate> candidates(count);
  for (int64_t place = 0; place < count; ++place) {
    candidates[place] = {ids_[(row * count_) + place], values_[(row * count_) + place]};
  }
  return candidates;
}

void LogitSummary::make_alone(std::span<const int32_t> requested_ids) {
  const int64_t rows = std::ssize(requested_ids);
  Arena arena(device_memory_.get());
  TopCandidates kernel = lay_out_results(arena, rows, count_);
  kernel.logits = logits_.slice_rows({0, rows});
  queue_.run(kernel);
  queue_.download(kernel.ids, Tensor::dense(ids_.data(), DType::i32, rows, count_));
  queue_.download(kernel.values, Tensor::dense(values_.data(), DType::f32, rows, count_));
  queue_.download(kernel.log_sums, Tensor::dense(log_sums_.data(), DType::f32, rows, 1));
  for (int64_t row = 0; row < rows; ++row) {
    if (requested_ids[row] < 0) continue;
    queue_.download(logits_.slice_rows({row, row + 1})
                        .slice_columns({requested_ids[row], requested_ids[row] + 1}),
                    Tensor::dense(&picked_[row], DType::f32, 1, 1));
  }
  queue_.sync();
}

void LogitSummary::make_together(std::span<const int32_t> requested_ids) {
  const int64_t rows = std::ssize(requested_ids);
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    report_widths_[rank] = report_width(columns_.share(rank), count_);
  }
  report_columns_.assign_sizes(report_widths_);
  reports_.resize(rows * report_columns_.total());
  const Tensor reports = Tensor::dense(reports_.data(), DType::f32, rows, report_columns_.total());

  if (const Range own = columns_.share(ranks_.rank()); !own.empty()) {
    const Report report = report_of(ranks_.rank(), reports);
    queue_.run(report.kernel);
    for (int64_t row = 0; row < rows; ++row) {
      if (own.contains(requested_ids[row]))
        *report.picked.row<float>(row) = logits_.row<float>(row)[requested_ids[row]];
    }
  }
  ranks_.gather_columns(reports, report_columns_);
  for (int64_t row = 0; row < rows && ranks_.rank() == 0; ++row) {
    merge_row(reports, row, requested_ids[row]);
  }
}

LogitSummary::Report LogitSummary::report_of(int rank, const Tensor& reports) const {
  const Range columns = columns_.share(rank);
  const int64_t count = std::min(count_, columns.size());
  int64_t next = report_columns_.share(rank).begin;
  const auto take = [&](DType dtype, int64_t width) {
    Tensor part = reports.slice_columns({next, next + width});
    part.dtype = dtype;
    next += width;
    return part;
  };
  return {{.logits = logits_.slice_rows({0, reports.rows}).slice_columns(columns),
           .ids = take(DType::i32, count),
           .values = take(DType::f32, count),
           .log_sums = take(DType::f32, 1),
           .block_sums = take(DType::f32, 2 * divide_up(columns.size(), logit_block))},
          take(DType::f32, 1)};
}

// In order of rank, which is that of id.
void LogitSummary::merge_row(const Tensor& reports, int64_t row, int32_t requested_id) {
  Leaders leaders{&ids_[row * count_], &values_[row * count_], count_};
  LogSum log_sum;
  for (int rank = 0; rank < ranks_.size(); ++rank) {
    const Range columns = columns_.share(rank);
    if (columns.empty()) continue;
    const auto& [kernel, picked] = report_of(rank, reports);
    for (int64_t place = 0; place < kernel.ids.columns; ++place) {
      leaders.offer(columns.begin + kernel.ids.row<int32_t>(row)[place],
                    kernel.values.row<float>(row)[place]);
    }
    for (int64_t block = 0; block < kernel.block_sums.columns / 2; ++block) {
      log_sum.add(kernel.block_sums.row<BlockSum>(row)[block]);
    }
    if (columns.contains(requested_id)) picked_[row] = *picked.row<float>(row);
  }
  log_sums_[row] = log_sum.value();
}

// Neighbouring rows travel together.
void LogitSummary::gather_whole_rows(std::span<const int32_t> requested_ids) {
  for (int64_t first = 0, end = 0; first < std::ssize(requested_ids); first = end + 1) {
    for (end = first; end < std::ssize(requested_ids) && requested_ids[end] == whole_row;) {
      ++end;
    }
    if (end > first) ranks_.gather_columns(logits_.slice_rows({first, end}), columns_);
  }
}

}  // namespace shardlm
