// Follows the check of every row that comes before a run: its progress, totals and notices.
#pragma once

#include <bitset>
#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "train/data/dataset.h"

namespace shardlm {

struct DataTotals {
  int64_t rows = 0;
  int64_t cut_rows = 0;
  int64_t rows_without_targets = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  // Beyond one for each record.
  int64_t added_rows = 0;
  bool spells_control_tokens = false;
  std::bitset<5> sources;

  bool has(RowSource source) const { return sources[static_cast<size_t>(source)]; }
};

class DataCheck {
 public:
  // May be empty.
  using Notify = std::function<void(const std::string&)>;

  DataCheck(std::span<const std::filesystem::path> files, Notify notify);

  // Of the files, for messages.
  std::string name() const;

  std::unique_ptr<Dataset> open(const std::filesystem::path& model_folder, const ModelSpec& spec,
                                const RowSettings& settings);

  // Tells at the start of a long check, and every few seconds of any.
  void show_progress(int64_t done, int64_t total, std::string_view unit = "rows");
  void add(const RowSummary& row);
  // Tells where the rows are not what the files would suggest.
  void finish() const;

  const DataTotals& totals() const { return totals_; }

 private:
  using Clock = std::chrono::steady_clock;

  std::vector<std::filesystem::path> files_;
  Notify notify_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point last_shown_ = start_;
  DataTotals totals_;
};

}  // namespace shardlm
