#include "model/layers/attention.h"

#include <fmt/format.h>

namespace shardlm {
namespace {

// Each head goes with the other layer's head at its place, and so finds its KV head on its rank.
Split cut_like(const Split& others, int64_t heads) {
  const auto first_at = [&](int64_t other) { return divide_up(other * heads, others.total()); };
  std::vector<int64_t> sizes(others.parts());
  for (int rank = 0; rank < others.parts(); ++rank) {
    sizes[rank] = first_at(others.share(rank).end) - first_at(others.share(rank).begin);
  }
  return Split::of_sizes(sizes);
}

}  // namespace

MixerState AttentionWeights::state() const {
  MixerState kept{spec.kv_layer ? 0 : kv_heads.size(), spec.head_dim, spec.window};
  if (indexer) kept.index = {indexer->head_dim, indexer->group_tokens};
  return kept;
}

Value AttentionWeights::forward(Pass& pass, const Branch& branch) const {
  pass.begin_part("attention");
  const Value projected = pass.linear(branch.input, qkv, {branch.input_norm});
  const Sparsity sparsity =
      indexer ? pass.choose_groups(branch.input, branch.input_norm, *indexer, branch.layer)
              : Sparsity{};
  const Value heads = pass.attend(projected,
                                  {.layer = branch.layer,
                                   .kv_layer = spec.kv_layer,
                                   .query_heads = query_heads,
                                   .kv_heads = kv_heads,
                                   .group_size = spec.query_heads / spec.kv_heads,
                                   .head_dim = spec.head_dim,
                                   .query_norm = query_norm,
                                   .key_norm = key_norm,
                                   .value_norm = value_norm,
                                   .values_are_keys = spec.values_are_keys,
                                   .norms_span_heads = spec.norms_span_heads,
                                   .growth = spec.growth,
                                   .rope = spec.rope,
                                   .scale = spec.scale,
                                   .window = spec.window,
                                   .sinks = sinks,
                                   .sparsity = sparsity},
                                  outputs);
  return branch.add_output(pass, spec.gated ? pass.gate(heads, outputs, projected) : heads, outputs,
                           output);
}

AttentionWeights AttentionSpec::arrange(const Arranger& arranger) const {
  const Split lenders = arranger.partition().of_heads(lender_heads.value_or(query_heads));
  const Split heads = cut_like(lenders, query_heads);
  const Range own_queries = arranger.own(heads);
  const Range own_keys = groups_of(arranger.own(lenders), lenders.total() / kv_heads);

  std::vector<ProjectionRows> slices;
  const auto add_half_of_each_head = [&](int64_t half) {
    for (int64_t head = own_queries.begin; head < own_queries.end; ++head) {
      slices.push_back({query, shifted({0, head_dim}, ((2 * head) + half) * head_dim)});
    }
  };
  if (gated && !own_queries.empty()) {
    add_half_of_each_head(0);
  } else {
    slices.push_back({query, own_queries.scaled(head_dim)});
  }
  if (!kv_layer) slices.push_back({key, own_keys.scaled(head_dim)});
  if (!kv_layer && !values_are_keys) slices.push_back({value, own_keys.scaled(head_dim)});
  if (gated) add_half_of_each_head(1);

  return {.spec = *this,
          .outputs = heads.scaled(head_dim),
          .query_heads = own_queries,
          .kv_heads = own_keys,
          .qkv = arranger.stack(slices),
          .query_norm = arranger.norm(query_norm),
          .key_norm = arranger.norm(key_norm),
          .output = arranger.cut({output}),
          .sinks = sinks ? arranger.placer().place_rows(*sinks, {&own_queries, 1}) : Tensor{},
          .value_norm = arranger.norm(value_norm),
          .indexer = indexer && !own_queries.empty() ? std::optional(indexer->arrange(arranger))
                                                     : std::nullopt};
}

LayerTraits AttentionSpec::traits() const {
  std::string_view only_on_cpus;
  if (head_dim > max_gpu_head_dim) only_on_cpus = "heads of more than 256";
  if (growth.rate != 0) only_on_cpus = "queries scaled by position";
  if (norms_span_heads) only_on_cpus = "norms across heads";
  if (sinks) only_on_cpus = "attention sinks";
  if (value_norm.kind != NormKind::none) only_on_cpus = "normalized values";
  if (kv_layer) only_on_cpus = "shared keys and values";
  if (indexer) only_on_cpus = "sparse attention";
  return {.name = only_on_cpus, .runs_on_gpus = only_on_cpus.empty(), .window = window};
}

std::string AttentionSpec::describe() const {
  return fmt::format("{} {} {} {}{}{}", query_heads, kv_heads, leading_bits(scale), window,
                     kv_layer ? fmt::format(" of {}", *kv_layer) : "",
                     indexer ? " " + indexer->describe() : "");
}

}  // namespace shardlm
