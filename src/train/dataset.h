// A data file as numbered rows of tokens. Only an index stays in memory: a row is read and
// tokenized each time that it is asked for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <vector>

#include "model/spec.h"
#include "train/data_settings.h"

namespace shardlm {

constexpr int32_t ignored_label = -100;

// Labels are unshifted: labels[t] is predicted at token t - 1, so labels[0] is never a target.
struct TokenRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
};

// What planning needs to know of a row, after it was cut.
struct RowSummary {
  int32_t tokens = 0;
  int32_t targets = 0;
  // Of the ids and labels, and the same on every host.
  uint32_t checksum = 0;
  bool was_cut = false;
};

class Dataset {
 public:
  virtual ~Dataset() = default;

  // At least 1.
  virtual int64_t size() const = 0;
  virtual int64_t max_length() const = 0;

  // Both throw an InputError that names the file and line. A row has at least one token, and its
  // ids and labels are within the vocabulary.
  virtual TokenRow row(int64_t index) const = 0;
  virtual RowSummary summary(int64_t index) const = 0;
};

// Throws InputError if the settings ask for more than the model's context.
int64_t choose_max_length(const ModelSpec& spec, const RowSettings& settings);

// Indexes the file. The tokenizer and template in `model_folder` are read only if a row needs them.
std::unique_ptr<Dataset> open_dataset(const std::filesystem::path& file,
                                      const std::filesystem::path& model_folder,
                                      const ModelSpec& spec, const RowSettings& settings);

}  // namespace shardlm
