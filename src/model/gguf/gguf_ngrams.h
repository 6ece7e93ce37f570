// A model's n-gram table in a GGUF file, which has room for one. Its hash is in the metadata.
#pragma once

#include <filesystem>

#include "formats/gguf/writer.h"
#include "model/gguf/gguf_tensors.h"

namespace shardlm {

// Maps it, and takes the file's multipliers. Throws InputError unless the file fits `table`.
void open_gguf_ngram_table(const std::filesystem::path& path, NgramTable& table);

// From the header alone.
int64_t gguf_ngram_table_bytes(const std::filesystem::path& path);

// Adds nothing for a model without one. Throws InputError for what llama.cpp would not load.
void add_gguf_ngram_keys(const ModelSpec& spec, gguf::HeaderWriter& header);

// So that an open table can be written as any other matrix is.
class NgramTableSource final : public ParameterSource {
 public:
  explicit NgramTableSource(const NgramTable& table);

  // It points into this object.
  GgufTensor plan(const ModelSpec& spec, GgufFileType type) const;

  DType dtype(const Parameter& /*parameter*/) const override { return values_->dtype(); }
  void read_rows(const Parameter& /*parameter*/, Range rows,
                 std::span<std::byte> target) const override {
    values_->read_rows(rows, target);
  }

 private:
  Parameter parameter_;
  std::shared_ptr<const RowTable> values_;
};

}  // namespace shardlm
