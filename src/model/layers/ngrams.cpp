#include "model/layers/ngrams.h"

#include <fmt/ranges.h>
#include <array>
#include <cmath>

namespace shardlm {

Value NgramWeights::forward(Pass& pass, int64_t layer, const Value& residual) const {
  pass.begin_part("n-grams");
  pass.keep_only_residual();
  const Value rows = pass.look_up_ngrams(lookup);
  pass.all_gather(rows, lookup.outputs);
  const auto project = [&](const Projection& projection) {
    const Value projected = pass.linear(rows, projection, {});
    pass.all_gather(projected, projection.outputs);
    return projected;
  };
  const Value keys = pass.normalize(project(key), key_norm, streams);
  const Value values = project(value);
  const Value queries = pass.normalize(residual, query_norm, streams);
  const Value scores = pass.add_product({pass.zeros(residual, streams), streams}, {keys, streams},
                                        {queries, streams},
                                        1 / std::sqrt(static_cast<float>(values.tensor.columns)));
  const Value gates = pass.activate(scores, Activation::root_sigmoid);
  const Value gated = pass.add_product({pass.zeros(residual, history.channels), streams},
                                       {gates, streams}, {values}, 1);
  const Value convolved = pass.convolve(
      pass.normalize(gated, convolution_norm, streams),
      {.filters = filters, .activation = Activation::silu, .history = {history}}, layer);
  return pass.add_scaled(pass.add_scaled(residual, gated, 1), convolved, 1);
}

// Without the multipliers, which are the checkpoint's once the table is open.
std::string NgramSpec::describe() const {
  return fmt::format("ngrams {} {} {} {}", table.reach(), table.eos_id,
                     fmt::join(table.head_rows, ","), leading_bits(key_norm.epsilon));
}

NgramWeights NgramSpec::arrange(const Arranger& arranger) const {
  const Split heads = arranger.partition().of_heads(std::ssize(table.head_rows));
  const int64_t channels = arranger.rows_of(filters);
  return {.streams = streams,
          .lookup = {table, arranger.own(heads), heads.scaled(table.columns)},
          .key = arranger.cut({key}),
          .value = arranger.cut({value}),
          .key_norm = arranger.norm(key_norm),
          .query_norm = arranger.norm(query_norm),
          .convolution_norm = arranger.norm(convolution_norm),
          .filters = arranger.placer().place_rows(filters, std::array{Range{0, channels}}),
          .history = {channels, arranger.columns_of(filters), /*dilation=*/table.reach() + 1}};
}

}  // namespace shardlm
