// An inference step's operations in which tokens meet: attention, its gate, and the delta rule.
#include "infer/step/inference_pass.h"

namespace shardlm {
namespace {

// Of the ranks that have a KV head, the one with its first query head gives it to the others.
Split key_shares(const AttentionHeads& heads, const Split& queries) {
  const int64_t group = heads.group_size * heads.head_dim;
  std::vector<int64_t> sizes;
  for (int rank = 0; rank < queries.parts(); ++rank) {
    const Range own = queries.share(rank);
    sizes.push_back((divide_up(own.end, group) - divide_up(own.begin, group)) * heads.head_dim);
  }
  return Split::of_sizes(sizes);
}

}  // namespace

// Every rank normalizes whole rows, as a sum of squares in parts would depend on the cut.
void InferencePass::normalize_across_ranks(const Tensor& part, Range columns, const Split& shares,
                                           const Norm& norm) {
  if (shares.parts() == 1) return run(Normalize{part, norm, part});
  const Tensor whole = take_sums(part.rows, shares.total());
  run(Convert{.input = part, .output = whole.slice_columns(columns)});
  all_gather({whole}, shares);
  run(Normalize{whole, norm, whole});
  run(Convert{.input = whole.slice_columns(columns), .output = part});
}

// Only the host runs this, and there a step's positions can be read at once.
void InferencePass::grow_queries(const Tensor& queries, QueryGrowth growth) {
  if (step_.positions.data == nullptr) return;
  const std::span positions(step_.positions.row<int32_t>(0), queries.rows);
  growth.for_each_run(positions, [&](Range rows, float factor) {
    const Tensor part = queries.slice_rows(rows);
    run(Convert{.input = part, .output = part, .scale = factor});
  });
}

Tensor InferencePass::with_values(const Tensor& input, const AttentionHeads& heads) {
  const Tensor own = input.slice_columns({0, heads.input_columns()});
  if (heads.value_norm.kind == NormKind::none) return own;
  const int64_t width = heads.kv_heads.size() * heads.head_dim;
  const auto last_of = [&](const Tensor& rows) {
    return rows.slice_columns({rows.columns - width, rows.columns});
  };
  Tensor qkv = own;
  if (heads.values_are_keys) {
    qkv = take_sums(own.rows, own.columns + width);
    run(Convert{.input = own, .output = qkv.slice_columns({0, own.columns})});
  }
  run(Normalize{last_of(own), heads.value_norm, last_of(qkv)});
  return qkv;
}

Sparsity InferencePass::choose_groups(const Value& input, const Norm& norm, const Indexer& indexer,
                                      int64_t layer) {
  const ChooseGroups kernel{
      .heads = linear(input, indexer.projection, {norm}).tensor,
      .query_norm = indexer.query_norm,
      .key_norm = indexer.key_norm,
      .frequencies = resources_.activations.frequencies.at(indexer.rope),
      .rope_scale = resources_.spec.ropes.at(indexer.rope).scale,
      .batch = step_.batch,
      .cache = resources_.cache.layers.at(layer).index,
      .output = scratch_.take(DType::i32, input.tensor.rows, indexer.chosen_groups + 1)};
  run(kernel);
  return kernel.choice();
}

Value InferencePass::attend(const Value& input, const AttentionHeads& heads, const Split& outputs) {
  const Tensor output = take_operand(input.tensor.rows, outputs.total());
  const LayerCache& cache = resources_.cache.layers.at(heads.kv_layer.value_or(heads.layer));
  const Range queries = heads.query_heads.scaled(heads.head_dim);
  const Tensor own_queries = input.tensor.slice_columns({0, queries.size()});
  if (heads.norms_span_heads) {
    const Range keys = heads.kv_heads.scaled(heads.head_dim);
    normalize_across_ranks(own_queries, queries, outputs, heads.query_norm);
    normalize_across_ranks(input.tensor.slice_columns(shifted({0, keys.size()}, queries.size())),
                           keys, key_shares(heads, outputs), heads.key_norm);
  }
  grow_queries(own_queries, heads.growth);
  run(Attention{
      .qkv = with_values(input.tensor, heads),
      .query_heads = heads.query_heads.size(),
      .group_size = heads.group_size,
      .group_offset = heads.query_heads.begin - (heads.kv_heads.begin * heads.group_size),
      .query_norm = heads.norms_span_heads ? Norm{} : heads.query_norm,
      .key_norm = heads.norms_span_heads ? Norm{} : heads.key_norm,
      .rotation = heads.rope ? rotation(*heads.rope) : Tensor{},
      .scale = heads.scale,
      .window = heads.window,
      .batch = cache.is_local ? step_.local_batch : step_.batch,
      .cache = cache.pages,
      .output = own_columns(output, outputs),
      .sinks = heads.sinks,
      .sparsity = heads.sparsity,
  });
  return {output};
}

Value InferencePass::gate(const Value& value, const Split& columns, const Value& gates) {
  const Tensor own = own_columns(value.tensor, columns);
  const int64_t end = gates.tensor.columns;
  run(SigmoidGate{gates.tensor.slice_columns({end - own.columns, end}), own, own});
  return value;
}

Value InferencePass::delta_rule(const Value& inputs, const Value& controls, DeltaRule kernel,
                                int64_t layer, const Split& outputs) {
  kernel.inputs = inputs.tensor;
  kernel.controls = controls.tensor;
  const Tensor output = take_operand(kernel.inputs.rows, outputs.total());
  kernel.runs = step_.batch.runs;
  kernel.state_runs = step_.state_runs;
  kernel.states = resources_.cache.layers.at(layer).states;
  kernel.output = own_columns(output, outputs);
  run(kernel);
  return {output};
}

}  // namespace shardlm
