// Data files as numbered records, each of which gives rows of tokens. Only an index stays in
// memory: a record is read and tokenized each time that it is asked for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <vector>

#include "formats/data/data_paths.h"
#include "formats/data/data_text.h"
#include "formats/data/row.h"
#include "model/spec.h"
#include "train/data/data_settings.h"

namespace shardlm {

enum class RowSource : uint8_t { ids, masked_ids, text, plain_text, pair };

// What planning needs to know of a row, after it was cut.
struct RowSummary {
  int32_t tokens = 0;
  int32_t targets = 0;
  // Of the ids and labels, and the same on every host.
  uint32_t checksum = 0;
  bool was_cut = false;
  // Whether it is of the same record as the row before it.
  bool continues_record = false;
  // Whether it spells a control token that stayed text.
  bool spells_control_token = false;
  RowSource source = RowSource::ids;
};

// Labels are unshifted: labels[t] is predicted at token t - 1, so labels[0] is never a target.
struct TokenRow {
  std::vector<int32_t> ids;
  std::vector<int32_t> labels;
  RowSummary summary;
};

// A record is a row of a file, or a window of plain text. Const members are safe to use from
// several threads.
class Dataset {
 public:
  virtual ~Dataset() = default;

  // Of the files' text.
  virtual uint64_t checksum() const = 0;

  // Plain text has records only once the tokens of each of its passages have been counted and set.
  virtual int64_t passage_count() const = 0;
  virtual int32_t count_passage(int64_t passage) const = 0;
  virtual void set_passage_tokens(std::span<const int32_t> counts) = 0;

  // At least 1.
  virtual int64_t size() const = 0;
  virtual int64_t max_length() const = 0;
  // Then every record is a pair: a chosen row and a rejected one. Both have targets, or neither.
  virtual bool has_preferences() const = 0;

  // One row, or several for a conversation whose replies need different prompts. A row has at
  // least one token, and its ids and labels are within the vocabulary. Throws an InputError that
  // names the file and line.
  virtual std::vector<TokenRow> rows(int64_t record) const = 0;

  // Reads the tokenizer and the template now, rather than when a row first needs them.
  virtual void load_tokenizer() const = 0;
};

// Throws InputError if only one of them has preferences.
void require_same_kind(const Dataset& training, const Dataset& evaluation);

// Throws InputError if the settings ask for more than the model's context.
int64_t choose_max_length(const ModelSpec& spec, const RowSettings& settings);

// Indexes the files, whose records follow each other. The tokenizer and template in `model_folder`
// are read only if a row needs them.
std::unique_ptr<Dataset> index_dataset(const DataPaths& paths,
                                       const std::filesystem::path& model_folder,
                                       const ModelSpec& spec, const RowSettings& settings,
                                       const Unpacking& unpacking);

// Finds and indexes the files of training data, and counts their passages on this thread.
std::unique_ptr<Dataset> open_dataset(std::span<const std::filesystem::path> paths,
                                      const std::filesystem::path& model_folder,
                                      const ModelSpec& spec, const RowSettings& settings);

}  // namespace shardlm
