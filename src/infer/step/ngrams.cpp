// An inference step's operations for n-gram embeddings.
#include <algorithm>

#include "infer/step/inference_pass.h"

namespace shardlm {

// Only the host runs this, and there a step's tokens can be read at once.
Value InferencePass::look_up_ngrams(const NgramLookup& lookup) {
  const Tensor rows = take_sums(step_.ids.columns, lookup.outputs.total());
  if (step_.ids.data == nullptr) return {rows};
  std::vector<NgramRun> runs;
  std::span<const int32_t> earlier = step_.earlier_ids;
  for (int64_t index = 0; index < step_.batch.runs.rows; ++index) {
    const Run& run = *step_.batch.runs.row<Run>(index);
    const int64_t count = std::min<int64_t>(run.position, lookup.table.reach());
    runs.push_back(
        {earlier.first(count),
         {step_.ids.row<int32_t>(0) + run.first_token, static_cast<size_t>(run.tokens)}});
    earlier = earlier.subspan(count);
  }
  lookup.read(runs, rows);
  return {rows};
}

Value InferencePass::convolve(const Value& input, ConvolveRuns kernel, int64_t layer) {
  kernel.input = input.tensor;
  kernel.runs = step_.batch.runs;
  kernel.state_runs = step_.state_runs;
  kernel.history = resources_.cache.layers.at(layer).history;
  kernel.output = take_sums(input.tensor.rows, input.tensor.columns);
  run(kernel);
  return {kernel.output};
}

}  // namespace shardlm
