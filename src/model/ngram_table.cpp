#include "model/ngram_table.h"

#include <fmt/format.h>
#include <algorithm>

#include "base/error.h"

namespace shardlm {
namespace {

// hashes[n] is that of the token and the n before it. Products wrap, as PyTorch's do.
void hash_ngrams(const NgramTable& table, const NgramRun& run, int64_t token,
                 std::span<uint64_t> hashes) {
  uint64_t hash = 0;
  bool is_past_start = false;
  for (int64_t back = 0; back < std::ssize(hashes); ++back) {
    const int64_t place = token - back;
    int32_t id = table.eos_id;
    if (!is_past_start && place >= -std::ssize(run.earlier)) {
      id = place >= 0 ? run.tokens[place] : run.earlier[std::ssize(run.earlier) + place];
    }
    is_past_start = back > 0 && id == table.eos_id;
    hash ^= static_cast<uint64_t>(id) * static_cast<uint64_t>(table.multipliers[back]);
    hashes[back] = hash;
  }
}

int64_t row_of_hash(const NgramTable& table, int64_t head, uint64_t hash) {
  const int64_t remainder = static_cast<int64_t>(hash) % table.head_rows[head];
  return table.head_starts[head] + remainder + (remainder < 0 ? table.head_rows[head] : 0);
}

}  // namespace

Range NgramTable::rows_of_shard(int64_t shard) const {
  return {shard * shard_rows, std::min(rows, (shard + 1) * shard_rows)};
}

std::string NgramTable::shard_name(int64_t shard) const {
  return fmt::format("{}.ngram_embedding.shard_{}.weight", module, shard);
}

void NgramLookup::read(std::span<const NgramRun> runs, const Tensor& output) const {
  invariant(table.values != nullptr, "a table is opened before the model runs");
  const int64_t heads_of_length = std::ssize(table.head_rows) / table.reach();
  std::vector<uint64_t> hashes(table.multipliers.size());
  std::vector<RowTable::Request> requests;
  requests.reserve(output.rows * heads.size());
  int64_t output_row = 0;
  for (const NgramRun& run : runs) {
    for (int64_t token = 0; token < std::ssize(run.tokens); ++token, ++output_row) {
      hash_ngrams(table, run, token, hashes);
      for (int64_t head = heads.begin; head < heads.end; ++head) {
        requests.push_back({row_of_hash(table, head, hashes[1 + (head / heads_of_length)]),
                            output.row<float>(output_row) + (head * table.columns)});
      }
    }
  }
  table.values->look_up(requests);
}

}  // namespace shardlm
