#include "infer/step/inference_pass.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "comm/profiled.h"

namespace shardlm {
namespace {

// An expert's choices, among the step's and among its group's.
struct ExpertRows {
  Range in_step;
  Range in_group;
};

// Only adapters need them on the host, whose wait for them keeps a step from being replayed.
std::vector<int32_t> bounds_for_terms(Queue& queue, const Choices& choices,
                                      const GroupedProjection& group) {
  return group.terms.empty() ? std::vector<int32_t>{} : download_bounds(queue, choices);
}

// In a rehearsal there are no bounds, and every token may choose the expert.
ExpertRows rows_of_expert(std::span<const int32_t> bounds, const GroupedProjection& group,
                          int64_t expert, int64_t tokens) {
  if (bounds.empty()) return {{0, tokens}, {0, tokens}};
  const Range own{bounds[expert], bounds[expert + 1]};
  return {own, shifted(own, -bounds[group.experts.begin])};
}

// Whether each rank can round its own columns for all: they are whole blocks, and nothing needs
// them as they were. Every rank reaches the same answer, as each then has rows of the reader.
bool rounds_by_shares(const Split& columns, const Projection& reader) {
  if (columns.parts() < 2) return false;
  for (int rank = 0; rank < columns.parts(); ++rank) {
    if (columns.share(rank).begin % block_columns != 0) return false;
    if (reader.outputs.share(rank).empty()) return false;
  }
  return reader.matrices.size() == 1 && reader.term.empty() &&
         traits_of(reader.matrices.front().shape.format).input == InputRounding::mixed_blocks;
}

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

InferencePass::InferencePass(const Resources& resources, const StepTensors& step)
    : resources_(resources), step_(step), scratch_(resources.activations.scratch) {
  find_rotations();
}

void InferencePass::find_rotations() {
  for (int rope = 0; rope < std::ssize(resources_.spec.ropes); ++rope) {
    run(RopeAngles{.positions = step_.positions,
                   .frequencies = resources_.activations.frequencies[rope],
                   .scale = resources_.spec.ropes[rope].scale,
                   .output = rotation(rope)});
  }
}

void InferencePass::run(const Kernel& kernel) {
  const Activations& memory = resources_.activations;
  invariant(memory.scratch == nullptr || scratch_.peak_bytes() <= memory.footprint.scratch_bytes,
            "a step takes no more memory than its rehearsal");
  resources_.queue.run(kernel);
}

void InferencePass::begin_part(std::string_view name) {
  mark_part(resources_.queue, name);
}

Value InferencePass::embed(const Projection& table, float scale) {
  const Tensor residual = resources_.activations.residual.slice_rows({0, step_.ids.columns})
                              .slice_columns({0, resources_.spec.hidden});
  read_rows(table, scale, residual);
  return {residual};
}

Value InferencePass::look_up(const Projection& table, float scale) {
  const Tensor rows = take_sums(step_.ids.columns, table.matrices.front().shape.columns);
  read_rows(table, scale, rows);
  return {rows};
}

void InferencePass::read_rows(const Projection& table, float scale, const Tensor& output) {
  const int64_t first_id = table.outputs.share(resources_.rank).begin;
  run(Embed{
      .table = table.matrices.front(), .first_id = first_id, .ids = step_.ids, .output = output});
  // To another rank's token, it adds zeros.
  if (const LowRankTerm& term = table.lookup_term; !term.empty()) {
    const Tensor reduced = take_sums(output.rows, term.a.shape.columns);
    run(Embed{.table = term.a, .first_id = first_id, .ids = step_.ids, .output = reduced});
    run(Linear{
        .input = reduced, .weights = term.parts.front().b, .accumulate = true, .output = output});
  }
  resources_.link.merge(output);
  if (scale != 1) run(Convert{.input = output, .output = output, .scale = scale});
}

Value InferencePass::add_positions(const Value& residual, const Matrix& table) {
  run(Embed{.table = table, .ids = step_.positions, .accumulate = true, .output = residual.tensor});
  return residual;
}

Value InferencePass::linear(const Value& input, const Projection& projection, const Fused& fused) {
  const int64_t rows = input.tensor.rows;
  const int64_t columns =
      projection.outputs.parts() == 0 ? count_outputs(projection) : projection.outputs.total();
  const Tensor output =
      fused.activation == Activation::none ? take_sums(rows, columns) : take_operand(rows, columns);
  multiply(
      {.input = input.tensor, .norm = fused.norm, .activation = fused.activation, .output = output},
      projection);
  return {output};
}

Value InferencePass::add_linear(const Value& residual, const Value& input,
                                const Projection& projection) {
  multiply({.input = input.tensor, .accumulate = true, .output = residual.tensor}, projection);
  return residual;
}

Value InferencePass::add_normalized(const Value& residual, const Value& input, const Norm& norm) {
  if (residual.tensor.empty()) return residual;
  const Tensor normalized = take_sums(input.tensor.rows, input.tensor.columns);
  run(Normalize{.input = input.tensor, .norm = norm, .output = normalized});
  run(Convert{.input = normalized, .accumulate = true, .output = residual.tensor});
  return residual;
}

Value InferencePass::add_scaled(const Value& residual, const Value& input, float scale) {
  if (!residual.tensor.empty()) run(Convert{input.tensor, true, residual.tensor, scale});
  return residual;
}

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

void InferencePass::all_gather(const Value& value, const Split& columns) {
  if (!value.tensor.empty()) resources_.link.all_gather_columns(value.tensor, columns);
}

// Rounded, a whole block has half the bytes, and only one rank spends time on it.
Value InferencePass::all_gather_input(const Value& value, const Split& columns,
                                      const Projection& reader) {
  if (!resources_.rounds_gathered_inputs || !rounds_by_shares(columns, reader)) {
    all_gather(value, columns);
    return value;
  }
  const Split blocks = columns.in_groups_of(block_columns);
  const Split words = blocks.scaled(rounded_block_words);
  const Tensor rounded = scratch_.take(DType::i32, value.tensor.rows, words.total());
  run(RoundInput{value.tensor, reader.matrices.front(), blocks.share(resources_.rank),
                 own_columns(rounded, words)});
  all_gather({rounded}, words);
  return {rounded};
}

Value InferencePass::drop_idle_rows(const Value& residual, int64_t layer) {
  const ModelSpec& spec = resources_.spec;
  const bool is_heads = spec.prediction_head && layer == std::ssize(spec.layers);
  if ((layer != spec.last_caching_layer() && !is_heads) || keeps_all_rows()) return residual;
  const Value kept{select_predicting(residual.tensor)};
  if (layer + 1 < std::ssize(spec.layers)) {
    step_.positions = step_.predicting_positions;
    step_.batch = step_.predicting_batch;
    step_.local_batch = step_.predicting_local_batch;
    find_rotations();
  }
  return kept;
}

void InferencePass::predict(const Value& residual, const Norm& norm, const Projection& head) {
  Tensor rows = residual.tensor;
  if (resources_.spec.has_drafter()) {
    run(Normalize{rows, norm, resources_.activations.hidden.slice_rows({0, rows.rows})});
  }
  if (keeps_all_rows()) rows = select_predicting(rows);
  const Tensor logits =
      resources_.activations.logits.slice_rows(shifted({0, rows.rows}, step_.first_logit_row));
  multiply({.input = rows, .norm = norm, .output = logits}, head);
  if (const float scale = resources_.spec.logit_scale; scale != 1 && !logits.empty()) {
    const Tensor own = own_columns(logits, head.outputs);
    run(Convert{.input = own, .output = own, .scale = scale});
  }
  if (const float cap = resources_.spec.logit_cap; cap != 0 && !logits.empty()) {
    run(SoftCap{own_columns(logits, head.outputs), cap});
  }
  if (resources_.gathers_logits) all_gather({logits}, head.outputs);
}

Value InferencePass::join_hidden(const Value& embedded, const Norm& embedding_norm,
                                 const Norm& hidden_norm, const Projection& projection) {
  const int64_t columns = embedded.tensor.columns;
  const Tensor joined = take_sums(embedded.tensor.rows, 2 * columns);
  const Tensor hidden = take_sums(embedded.tensor.rows, columns);
  run(SelectRows{resources_.activations.hidden, step_.hidden_rows, hidden});
  const auto put = [&](const Tensor& half, const Norm& norm, int64_t first) {
    const Tensor target = joined.slice_columns({first, first + columns});
    if (norm.kind == NormKind::none) return run(Convert{.input = half, .output = target});
    run(Normalize{half, norm, target});
  };
  put(embedded.tensor, embedding_norm, 0);
  put(hidden, hidden_norm, columns);
  const Tensor residual = embedded.tensor.slice_columns({0, projection.outputs.total()});
  multiply({.input = joined, .output = residual}, projection);
  return {residual};
}

void InferencePass::predict_draft(const Value& residual, const Norm& norm, const Projection& head,
                                  const Value& hidden) {
  const Range rows{0, residual.tensor.rows};
  run(Convert{.input = hidden.tensor, .output = resources_.activations.hidden.slice_rows(rows)});
  const Tensor logits = resources_.activations.logits.slice_rows(rows);
  multiply({.input = residual.tensor, .norm = norm, .output = logits}, head);
  if (resources_.gathers_logits) all_gather({logits}, head.outputs);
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

Choices InferencePass::route(const Value& scores, Route kernel, const Tensor& expert_scales) {
  kernel.scores = scores.tensor;
  const int64_t choices = kernel.scores.rows * (kernel.chosen + kernel.shared);
  kernel.choices = {scratch_.take(DType::i32, 1, kernel.scores.columns + 1),
                    scratch_.take(DType::i32, 1, choices), take_sums(1, choices)};
  run(kernel);
  if (!expert_scales.empty())
    run(ScaleChoices{kernel.choices, expert_scales, kernel.choices.weights});
  return kernel.choices;
}

Value InferencePass::grouped_linear(const Value& input, const GroupedProjection& projection,
                                    const Choices& choices, const Fused& fused) {
  const Tensor& tokens = input.tensor;
  const Tensor output = take_operand(projection.choices * tokens.rows, projection.outputs.total());
  const Tensor own = own_columns(output, projection.outputs);
  const Choices own_choices = choices.of(projection.experts);
  if (projection.matrices.front().shape.gated) {
    run(ExpertsUp{tokens, fused.norm, projection.matrices, fused.activation, own_choices, own,
                  projection.biases});
  } else if (!own.empty()) {
    const Tensor sums = take_sums(own.rows, 2 * own.columns);
    const int64_t first_columns = projection.matrices.front().shape.outputs;
    run(ExpertsUp{tokens, fused.norm, projection.matrices, Activation::none, own_choices,
                  sums.slice_columns({0, first_columns}), projection.biases});
    if (!projection.values.empty()) {
      run(ExpertsUp{tokens, fused.norm, projection.values, Activation::none, own_choices,
                    sums.slice_columns({first_columns, sums.columns}), projection.value_biases});
    }
    const int64_t start = scratch_.used_bytes();
    const std::vector<int32_t> bounds = bounds_for_terms(resources_.queue, choices, projection);
    for (const auto& [expert, term] : projection.terms) {
      const ExpertRows rows = rows_of_expert(bounds, projection, expert, tokens.rows);
      if (rows.in_step.empty()) continue;
      const Tensor selected = take_sums(rows.in_step.size(), tokens.columns);
      run(SelectRows{tokens, choices.tokens.slice_columns(rows.in_step), selected});
      add_term(selected, fused.norm, term, sums.slice_rows(rows.in_group));
      scratch_.rewind(start);
    }
    activate(sums, fused.activation, own);
  }
  return {output};
}

Value InferencePass::add_grouped_linear(const Value& residual, const Value& input,
                                        const GroupedProjection& projection,
                                        const Choices& choices) {
  const Tensor own = own_columns(residual.tensor, projection.outputs);
  run(ExpertsDown{input.tensor, projection.matrices, choices.of(projection.experts), own,
                  projection.biases});
  const int64_t start = scratch_.used_bytes();
  const std::vector<int32_t> bounds = bounds_for_terms(resources_.queue, choices, projection);
  for (const auto& [expert, term] : projection.terms) {
    const Range rows = rows_of_expert(bounds, projection, expert, own.rows).in_group;
    if (rows.empty()) continue;
    const Tensor reduced = take_operand(rows.size(), term.a.shape.outputs);
    run(Linear{.input = input.tensor.slice_rows(rows), .weights = term.a, .output = reduced});
    run(ExpertsDown{reduced, {&term.parts.front().b, 1}, choices.of({expert, expert + 1}), own});
    scratch_.rewind(start);
  }
  return residual;
}

Tensor InferencePass::select_predicting(const Tensor& rows) {
  const Tensor kept = resources_.activations.predicting.slice_rows({0, step_.predicting.columns});
  run(SelectRows{rows.slice_columns({0, kept.columns}), step_.predicting, kept});
  return kept.slice_columns({0, rows.columns});
}

Tensor InferencePass::take_operand(int64_t rows, int64_t columns) {
  largest_operand_ = std::max(largest_operand_, rows * columns);
  return scratch_.take(resources_.activations.operand_dtype, rows, columns);
}

Tensor InferencePass::own_columns(const Tensor& tensor, const Split& columns) const {
  return columns.parts() == 0 ? tensor : tensor.slice_columns(columns.share(resources_.rank));
}

Tensor InferencePass::rotation(int rope) const {
  return resources_.activations.rotations.at(rope).slice_rows({0, step_.positions.columns});
}

void InferencePass::multiply(Linear kernel, const Projection& projection) {
  if (kernel.output.empty()) return;
  const Tensor output = own_columns(kernel.output, projection.outputs);
  // One kernel can finish a projection only if it has all of every sum, and the gate's too.
  const bool is_one_kernel = projection.matrices.size() == 1 && projection.term.empty();
  const Activation last_step =
      is_one_kernel ? Activation::none : std::exchange(kernel.activation, Activation::none);
  const Tensor sums =
      last_step == Activation::none ? output : take_sums(output.rows, count_outputs(projection));

  const Tensor input = kernel.input;
  kernel.input = interleave(input, projection.column_order);
  Range rows;
  for (const Matrix& matrix : projection.matrices) {
    kernel.weights = matrix;
    kernel.output = sums.slice_columns({rows.end, rows.end + matrix.shape.outputs});
    rows = {rows.end, rows.end + matrix.shape.rows()};
    if (!projection.bias.empty()) kernel.bias = projection.bias.slice_columns(rows);
    run(kernel);
  }
  if (!projection.term.empty()) add_term(input, kernel.norm, projection.term, sums);
  if (last_step != Activation::none) activate(sums, last_step, output);
}

Tensor InferencePass::interleave(const Tensor& input, Interleaving order) {
  if (order.keeps_order()) return input;
  const Tensor ordered = scratch_.take(input.dtype, input.rows, input.columns);
  for (int64_t first = 0; first < input.columns; first += order.width) {
    run(Convert{.input = input.slice_columns(shifted({0, order.width}, first)),
                .output = ordered.slice_columns(shifted({0, order.width}, order(first)))});
  }
  return ordered;
}

// Every rank has the whole input, so each works out A x for itself, and nothing is exchanged.
void InferencePass::add_term(const Tensor& input, const Norm& norm, const LowRankTerm& term,
                             const Tensor& sums) {
  const Tensor reduced = take_sums(input.rows, term.a.shape.outputs);
  run(Linear{.input = input, .norm = norm, .weights = term.a, .output = reduced});
  for (const LowRankTerm::Part& part : term.parts) {
    run(Linear{.input = reduced.slice_columns(part.inputs),
               .weights = part.b,
               .accumulate = true,
               .output = sums.slice_columns(part.outputs)});
  }
}

void InferencePass::activate(const Tensor& sums, Activation activation, const Tensor& output) {
  const bool rounds = output.dtype != DType::f32;
  const Tensor activated = rounds ? take_sums(output.rows, output.columns) : output;
  run(Activate{.input = sums, .activation = activation, .output = activated});
  if (rounds) run(Convert{.input = activated, .output = output});
}

}  // namespace shardlm
