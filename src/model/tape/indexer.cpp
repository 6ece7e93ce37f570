// The tape's choice of groups for sparse attention. A choice has no gradient, so nothing of the
// indexer is kept but its result.
#include <numeric>

#include "model/tape/tape.h"

namespace shardlm {

Sparsity Tape::choose_groups(const Value& input, const Norm& norm, const Indexer& indexer,
                             int64_t /*layer*/) {
  const int64_t tokens = std::ssize(whole_positions_);
  // Memory must follow from the count of tokens alone, as the rehearsal has no long sequence.
  if (tokens < (indexer.chosen_groups + 1) * indexer.group_tokens) return {};
  const Sparsity sparsity{indexer.group_tokens,
                          memory_.take(DType::i32, tokens, indexer.chosen_groups + 1)};

  const Mark start = mark();
  const Value projected = linear(input, indexer.projection, {norm});
  const Tensor heads = spread(projected, {0, projected.tensor.columns}).tensor;
  // The sequences take turns in the same pages.
  std::vector<int32_t> pages(divide_up(tokens, page_tokens));
  std::iota(pages.begin(), pages.end(), 0);
  const IndexShape shape{indexer.head_dim, indexer.group_tokens, settings_.dtype};
  ChooseGroups kernel{.query_norm = indexer.query_norm,
                      .key_norm = indexer.key_norm,
                      .frequencies = frequencies_.at(indexer.rope),
                      .rope_scale = spec_.ropes.at(indexer.rope).scale,
                      .batch = {.runs = memory_.take(DType::i32, 1, sizeof(Run) / sizeof(int32_t)),
                                .pages = upload(pages)},
                      .cache = {shape, memory_.take(std::ssize(pages) * shape.page_bytes())}};
  for (size_t index = 0; index + 1 < whole_bounds_.size(); ++index) {
    const Range sequence{whole_bounds_[index], whole_bounds_[index + 1]};
    if (sparsity.is_dense_at(sequence.size() - 1)) continue;
    Run run{.tokens = static_cast<int32_t>(sequence.size())};
    queue_.upload(Tensor::dense(&run, DType::i32, 1, kernel.batch.runs.columns), kernel.batch.runs);
    kernel.heads = heads.slice_rows(sequence);
    kernel.batch.longest_run = run.tokens;
    kernel.output = sparsity.groups.slice_rows(sequence);
    queue_.run(kernel);
  }
  forget(start);
  return sparsity;
}

}  // namespace shardlm
