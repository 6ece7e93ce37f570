// What a sampler needs of some rows of logits, on rank 0's host: each row's best few, its log-sum,
// and one logit of choice.
//
// CPU ranks keep their own columns of the logits, and send only their best few and a sum for each
// block of them. Rank 0 gets from those the bits that it would from whole rows.
#pragma once

#include <span>
#include <vector>

#include "comm/communicator.h"
#include "device/device.h"
#include "infer/sample/sampling.h"

namespace shardlm {

class LogitSummary {
 public:
  // A row's requested id is that of the logit to pick, or one of these.
  static constexpr int32_t nothing = -1;
  // The row is to be whole in rank 0's logits.
  static constexpr int32_t whole_row = -2;

  // `columns` says which of them each of `ranks` computes.
  LogitSummary(Device& device, Queue& queue, Communicator& ranks, Tensor logits, Split columns);

  // Whether the ranks need not gather the logits, but must all call make().
  static bool is_shared_work(const Device& device, const Split& columns);

  // Summarizes the first rows, one for each id, with the `count` best logits of each.
  void make(int64_t count, std::span<const int32_t> requested_ids);

  // The row's first `count` candidates, in falling order, with ties to the lowest id.
  std::vector<Candidate> best(int64_t row, int64_t count) const;
  std::vector<Candidate> best(int64_t row) const { return best(row, count_); }
  // Not finite if a logit is NaN or +infinity.
  float log_sum(int64_t row) const { return log_sums_[row]; }
  float picked(int64_t row) const { return picked_[row]; }

 private:
  // What one rank tells of its columns, with a row for each row of logits.
  struct Report {
    TopCandidates kernel;
    Tensor picked;
  };

  void make_alone(std::span<const int32_t> requested_ids);
  void make_together(std::span<const int32_t> requested_ids);
  Report report_of(int rank, const Tensor& reports) const;
  void merge_row(const Tensor& reports, int64_t row, int32_t requested_id);
  void gather_whole_rows(std::span<const int32_t> requested_ids);

  Queue& queue_;
  Communicator& ranks_;
  Tensor logits_;
  Split columns_;
  bool is_shared_work_;
  Buffer device_memory_;

  int64_t count_ = 0;
  std::vector<int32_t> ids_;
  std::vector<float> values_;
  std::vector<float> log_sums_;
  std::vector<float> picked_;

  // The ranks' reports side by side, and each one's width.
  std::vector<float> reports_;
  std::vector<int64_t> report_widths_;
  Split report_columns_;
};

}  // namespace shardlm
