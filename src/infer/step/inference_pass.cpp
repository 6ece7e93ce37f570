#include "infer/step/inference_pass.h"

#include <algorithm>
#include <utility>

#include "comm/profiled.h"

namespace shardlm {
namespace {

// Whether each rank can round its own columns for all: they are whole blocks, and nothing needs
// them as they were. Every rank reaches the same answer, as each then has rows of the reader.
bool rounds_by_shares(const Split& columns, const Projection& reader) {
  if (columns.parts() < 2) return false;
  for (int rank = 0; rank < columns.parts(); ++rank) {
    if (columns.share(rank).begin % block_columns != 0) return false;
    if (reader.outputs.share(rank).empty()) return false;
  }
  return reader.matrices.size() == 1 && reader.terms.empty() &&
         traits_of(reader.matrices.front().shape.format).input == InputRounding::mixed_blocks;
}

}  // namespace

InferencePass::InferencePass(const Resources& resources, const StepTensors& step)
    : resources_(resources),
      step_(step),
      scratch_(resources.activations.scratch, resources.activations.scratch == nullptr
                                                  ? INT64_MAX
                                                  : resources.activations.footprint.scratch_bytes) {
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
  for_each_term(table.lookup_terms, output.rows, [&](const LowRankTerm& term, Range rows) {
    const Tensor reduced = take_sums(rows.size(), term.a.shape.columns);
    run(Embed{.table = term.a,
              .first_id = first_id,
              .ids = step_.ids.slice_columns(rows),
              .output = reduced});
    run(Linear{.input = reduced,
               .weights = term.parts.front().b,
               .accumulate = true,
               .output = output.slice_rows(rows)});
  });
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
    normalize_or_copy(rows, norm, resources_.activations.hidden.slice_rows({0, rows.rows}));
  }
  if (keeps_all_rows()) rows = select_predicting(rows);
  const Range target = shifted({0, rows.rows}, step_.first_logit_row);
  if (resources_.spec.embeds) {
    if (!target.empty())
      normalize_or_copy(rows, norm, resources_.activations.hidden.slice_rows(target));
    return;
  }
  const Tensor logits = resources_.activations.logits.slice_rows(target);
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
  normalize_or_copy(embedded.tensor, embedding_norm, joined.slice_columns({0, columns}));
  normalize_or_copy(hidden, hidden_norm, joined.slice_columns({columns, 2 * columns}));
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

void InferencePass::normalize_or_copy(const Tensor& input, const Norm& norm, const Tensor& output) {
  if (norm.kind == NormKind::none) return run(Convert{.input = input, .output = output});
  run(Normalize{input, norm, output});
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
  const bool is_one_kernel = projection.matrices.size() == 1 && projection.terms.empty();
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
  for_each_term(projection.terms, input.rows, [&](const LowRankTerm& term, Range own) {
    add_term(input.slice_rows(own), kernel.norm, term, sums.slice_rows(own));
  });
  if (last_step != Activation::none) activate(sums, last_step, output);
}

void InferencePass::for_each_term(const LowRankTerms& terms, int64_t rows,
                                  const std::function<void(const LowRankTerm&, Range)>& use) {
  if (terms.empty()) return;
  const AdapterRows all{0, {0, rows}, {0, rows}};
  const std::span parts = step_.adapters.empty() ? std::span(&all, 1) : step_.adapters;
  // If every token predicts, the two are the same.
  const auto own =
      rows == parts.back().tokens.end ? &AdapterRows::tokens : &AdapterRows::predicting;
  invariant(rows == (parts.back().*own).end, "a row belongs to one token");
  const int64_t start = scratch_.used_bytes();
  for (const AdapterRows& part : parts) {
    const auto term = terms.find(static_cast<AdapterId>(part.adapter));
    if (term == terms.end() || (part.*own).empty()) continue;
    use(term->second, part.*own);
    scratch_.rewind(start);
  }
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
