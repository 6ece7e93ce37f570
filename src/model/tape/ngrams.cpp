// The tape's operations for n-gram embeddings.
#include "model/tape/tape.h"

namespace shardlm {

// The table is fixed, so there is no step.
Value Tape::look_up_ngrams(const NgramLookup& lookup) {
  const Value rows = new_value(wide(lookup.outputs.total()));
  if (rows.tensor.data == nullptr) return rows;
  const std::span<const int32_t> ids = tokens_.ids;
  const std::vector<int32_t>& bounds = tokens_.bounds;
  std::vector<NgramRun> runs(bounds.size() - 1);
  for (size_t index = 0; index < runs.size(); ++index) {
    runs[index].tokens = ids.subspan(bounds[index], bounds[index + 1] - bounds[index]);
    const int32_t shared = tokens_.shared.empty() ? 0 : tokens_.shared[index];
    if (shared > 0) runs[index].earlier = runs[index - 1].tokens.first(shared);
  }
  lookup.read(runs, rows.tensor);
  return rows;
}

Value Tape::convolve(const Value& own_input, ConvolveRuns kernel, int64_t /*layer*/) {
  const Range channels{0, own_input.tensor.columns};
  const Value input = spread(own_input, channels);
  const Value output = new_value(narrow_like(input.tensor));
  const Convolve convolution{input.tensor, kernel.filters, kernel.activation,
                             bounds_,      output.tensor,  kernel.history.shape.dilation};
  queue_.run(convolution);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    queue_.run(ConvolveGradient{convolution, gradient_of(output), gradient_columns(input, channels),
                                gradients.of(convolution.filters), gradients.accumulate});
  });
  return keep_own_rows(output);
}

}  // namespace shardlm
