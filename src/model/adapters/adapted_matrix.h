// The arithmetic of one matrix and its adapter, on the host. A row has the same bits whichever rows
// are read with it.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "model/adapters/saved_adapter.h"
#include "model/parameters/overlay.h"

namespace shardlm {

// DoRA multiplies each output of W + scale * B A by a gain: its magnitude over the length of its
// weights. Without DoRA the gains are 1.
class AdaptedMatrix {
 public:
  // `saved` has only the rows of B that belong to this matrix.
  AdaptedMatrix(std::string name, RowReader weights, SavedModule saved);

  // Rows of the whole sum, of W alone and of scale * B, each times the gains.
  std::vector<float> read_merged(Range rows) const;
  std::vector<float> read_weights(Range rows) const;
  std::vector<float> read_b(Range outputs) const;
  std::vector<float> read_a(Range rows) const { return saved_.a.read_rows(rows); }

 private:
  bool is_lookup() const { return saved_.module.is_lookup; }
  int64_t columns() const { return is_lookup() ? saved_.b.rows() : saved_.a.columns(); }

  std::vector<float> read_sums(Range rows) const;
  std::vector<double> sum_squares(Range outputs) const;
  std::vector<float> gains(Range outputs) const;
  std::vector<float> times_gains(std::vector<float> values, Range rows) const;
  std::vector<float> finite(std::vector<float> values) const;

  std::string name_;
  RowReader weights_;
  SavedModule saved_;
  // By output, and NaN until it is needed: a rank works out only its own.
  mutable std::vector<float> gains_;
  mutable std::mutex mutex_;
};

}  // namespace shardlm
