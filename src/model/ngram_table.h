// A table of hashed n-grams, and which of its rows a token reads. It is no Parameter: it is never
// loaded, quantized, cached or trained, and the host looks its rows up in the checkpoint's files.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/split.h"
#include "device/tensor.h"
#include "formats/weights/row_table.h"

namespace shardlm {

struct NgramTable {
  // In a checkpoint, it has the table and the hash's integers.
  std::string module;
  // It stands for every token before a sequence's start, and for any before itself.
  int32_t eos_id = 0;
  // One for the token, then one for each before it.
  std::vector<int64_t> multipliers;
  // Each head has rows of its own. The first heads hash pairs, as many more hash triples, and so
  // on.
  std::vector<int64_t> head_rows;
  std::vector<int64_t> head_starts;
  int64_t rows = 0;
  int64_t columns = 0;
  // A checkpoint has it in shards of so many rows, and the rest in the last.
  int64_t shard_rows = 0;
  int64_t stored_bytes = 0;
  // Null until model/parameters/ngram_tables.h has opened it, which a rehearsal does not need.
  std::shared_ptr<const RowTable> values;

  // How many tokens before its own a token hashes.
  int64_t reach() const { return std::ssize(multipliers) - 1; }
  int64_t shards() const { return divide_up(rows, shard_rows); }
  Range rows_of_shard(int64_t shard) const;
  std::string shard_name(int64_t shard) const;
  std::string whole_name() const { return module + ".ngram_embedding.weight"; }
};

// Consecutive tokens of a sequence.
struct NgramRun {
  // The latest before them: all that the sequence has, or as many as the hash reaches.
  std::span<const int32_t> earlier;
  std::span<const int32_t> tokens;
};

// A rank reads only the rows of its own heads, so hosts share the table's reads and its page cache.
struct NgramLookup {
  NgramTable table;
  Range heads;
  Split outputs;

  // Fills those heads' columns of `output`, which is the host's f32 with a row for each token.
  void read(std::span<const NgramRun> runs, const Tensor& output) const;
};

}  // namespace shardlm
