// The tape's two ends: the embeddings, and the head with its loss.
#include <algorithm>

#include "base/error.h"
#include "model/tape/tape.h"

namespace shardlm {
namespace {

// Rows of the head that are scored together.
struct HeadChunk {
  Range rows;
  std::span<const int32_t> segments;
};

std::vector<HeadChunk> even_chunks(int64_t rows, int64_t longest) {
  std::vector<HeadChunk> chunks(divide_up(rows, longest));
  const int64_t count = std::ssize(chunks);
  for (int64_t index = 0; index < count; ++index) {
    chunks[index].rows = {rows * index / count, rows * (index + 1) / count};
  }
  return chunks;
}

std::vector<HeadChunk> chunks_of_segments(std::span<const int32_t> bounds, int64_t longest) {
  std::vector<HeadChunk> chunks;
  while (bounds.size() > 1) {
    const auto last = std::ranges::upper_bound(bounds, bounds.front() + longest) - 1;
    chunks.push_back({{bounds.front(), *last}, {bounds.begin(), last + 1}});
    bounds = {last, bounds.end()};
  }
  return chunks;
}

// Calls `visit(rows, weight)` for each run of those rows whose sequences have one weight.
void for_each_weight(std::span<const int32_t> bounds, std::span<const float> weights, Range rows,
                     const std::function<void(Range, float)>& visit) {
  int64_t first = rows.begin;
  for (size_t index = 0; index < weights.size() && first < rows.end; ++index) {
    const bool goes_on = index + 1 < weights.size() && weights[index + 1] == weights[index];
    if (goes_on || bounds[index + 1] <= first) continue;
    const int64_t end = std::min<int64_t>(bounds[index + 1], rows.end);
    visit({first, end}, weights[index]);
    first = end;
  }
}

}  // namespace

Value Tape::embed(const Projection& table, float scale) {
  const Matrix matrix = table.matrices.front();
  const Value residual = new_sum(matrix.shape.columns);
  const Tensor gradient = gradients_[residual.id];
  read_rows(matrix, ids_, /*accumulate=*/false, residual.tensor);
  if (!table.training.adapters.empty()) adapt_embedding(residual, table.training);
  rescale(residual.tensor, scale);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    rescale(gradient, scale);
    scatter(gradient, ids_, plain_rows_of(matrix), spec_.padding_id, gradients);
  });
  return residual;
}

void Tape::adapt_embedding(const Value& residual, const TrainingParts& parts) {
  const Tensor a = parts.a;
  const Adapter adapter = parts.adapters.front();
  const Tensor rows = wide(a.columns);
  const Tensor reduced = narrow(a.columns);
  queue_.run(GatherRows{.table = a, .indices = ids_, .output = rows});
  queue_.run(Convert{.input = rows, .output = reduced});
  queue_.run(Matmul{{reduced}, {adapter.b}, adapter.scale, {}, residual.tensor, residual.tensor});
  steps_.emplace_back([=, this](const Gradients& gradients) {
    const Tensor gradient = gradient_of(residual);
    products_.differentiate_weights(adapter.b, reduced, gradient, adapter.scale,
                                    {gradients, segments_});
    queue_.run(Matmul{{gradient}, {adapter.b, true}, adapter.scale, {}, {}, rows});
    scatter(rows, ids_, a, spec_.padding_id, gradients);
  });
}

Value Tape::add_positions(const Value& residual, const Matrix& table) {
  read_rows(table, positions_, /*accumulate=*/true, residual.tensor);
  steps_.emplace_back([=, this](const Gradients& gradients) {
    scatter(gradients_[residual.id], positions_, plain_rows_of(table), std::nullopt, gradients);
  });
  return residual;
}

void Tape::read_rows(const Matrix& table, const Tensor& indices, bool accumulate,
                     const Tensor& output) {
  if (is_quantized(table.shape.format)) {
    queue_.run(Embed{.table = table, .ids = indices, .accumulate = accumulate, .output = output});
  } else {
    queue_.run(GatherRows{plain_rows_of(table), indices, accumulate, output});
  }
}

void Tape::scatter(const Tensor& gradient, const Tensor& indices, const Tensor& table,
                   std::optional<int64_t> spared_row, const Gradients& gradients) {
  std::byte* room = memory_.take(table.columns * size_of(DType::f64));
  const Tensor target = gradients.of(table);
  if (target.empty()) return;
  invariant(gradients.accumulate, "a table's gradient is added to");
  const Tensor kept = Tensor::dense(room, target.dtype, spared_row ? 1 : 0, table.columns);
  const int64_t row = spared_row.value_or(0);
  const Tensor spared = target.slice_rows({row, row + kept.rows});
  queue_.run(Convert{.input = spared, .output = kept});
  queue_.run(ScatterRows{gradient, indices, target});
  queue_.run(Convert{.input = kept, .output = spared});
}

void Tape::predict(const Value& residual, const Norm& norm, const Projection& head) {
  const Value selected =
      new_value(memory_.take(DType::f32, predicting_.columns, residual.tensor.columns));
  queue_.run(
      GatherRows{.table = residual.tensor, .indices = predicting_, .output = selected.tensor});
  const Tensor operand = normalized(selected.tensor, norm);
  // The head is linear, and its input is far smaller than its logits.
  rescale(operand, spec_.logit_scale);
  if (!settings_.loss_scale) {
    score(operand, head, {}, {}, {});
    return;
  }
  steps_.emplace_back([=, this, &head](const Gradients& gradients) {
    const Tensor gradient = differentiate_head(operand, head, gradients);
    rescale(gradient, spec_.logit_scale);
    if (norm.kind == NormKind::none) {
      add_gradient(selected, gradient);
    } else {
      normalize_gradient(selected, norm, gradient, gradients);
    }
    queue_.run(ScatterRows{gradients_[selected.id], predicting_, gradients_[residual.id]});
  });
}

Tensor Tape::differentiate_head(const Tensor& input, const Projection& head,
                                const Gradients& gradients) {
  const Tensor gradient = memory_.take(settings_.dtype, input.rows, input.columns);
  const size_t sequences = tokens_.bounds.size() - 1;
  if (!settings_.weigh) {
    score(input, head, std::vector(sequences, settings_.loss_scale.value_or(0)), gradients,
          gradient);
  } else if (gradients.of(head).empty()) {
    // A frozen head is passed only once, as its input's gradient can be weighed afterwards.
    score(input, head, std::vector(sequences, 1.0F), gradients, gradient);
    for_each_weight(tokens_.target_bounds(), settings_.weigh(losses()), {0, input.rows},
                    [&](Range rows, float weight) {
                      const Tensor part = gradient.slice_rows(rows);
                      queue_.run(Convert{.input = part, .output = part, .scale = weight});
                    });
  } else {
    score(input, head, {}, {}, {});
    score(input, head, settings_.weigh(losses()), gradients, gradient);
  }
  return gradient;
}

void Tape::score(const Tensor& input, const Projection& head, std::span<const float> weights,
                 const Gradients& gradients, const Tensor& input_gradient) {
  const Mark start = mark();
  const int64_t vocabulary = count_outputs(head);
  const int64_t most_rows = std::min(input.rows, settings_.logit_rows);
  // Aligned rows keep the fast products open to a vocabulary of any size.
  const auto for_vocabulary = [&](DType dtype) {
    return memory_.take(dtype, most_rows, round_up(vocabulary, 32)).slice_columns({0, vocabulary});
  };
  const Tensor logits = for_vocabulary(DType::f32);
  const Tensor logit_gradient = for_vocabulary(settings_.dtype);
  const Tensor reduced = memory_.take(settings_.dtype, most_rows, Products::rank_of(head));

  const std::vector<int32_t> bounds = tokens_.target_bounds();
  // Half a chunk each, so that a chunk is never nearly empty.
  const std::vector<int32_t> segments =
      cut_into_segments(bounds, std::min(divide_up(settings_.logit_rows, 2), max_segment_rows));
  for (const HeadChunk& chunk : gradients.is_on_grid()
                                    ? chunks_of_segments(segments, settings_.logit_rows)
                                    : even_chunks(input.rows, settings_.logit_rows)) {
    const Range room{0, chunk.rows.size()};
    const ProductInput part{input.slice_rows(chunk.rows), reduced.slice_rows(room)};
    products_.multiply(head, part, {}, logits.slice_rows(room));
    const SoftCap cap{logits.slice_rows(room), spec_.logit_cap};
    if (cap.cap != 0) queue_.run(cap);
    const auto find_losses = [&](Range rows, float weight) {
      const Range own = shifted(rows, -chunk.rows.begin);
      queue_.run(CrossEntropy{logits.slice_rows(own), targets_.slice_columns(rows), weight,
                              losses_.slice_columns(rows),
                              weights.empty() ? Tensor{} : logit_gradient.slice_rows(own)});
    };
    if (weights.empty()) {
      find_losses(chunk.rows, 0);
      continue;
    }
    for_each_weight(bounds, weights, chunk.rows, find_losses);
    if (cap.cap != 0) queue_.run(SoftCapGradient{cap, logit_gradient.slice_rows(room)});
    products_.differentiate(head, part, logit_gradient.slice_rows(room),
                            input_gradient.slice_rows(chunk.rows), {gradients, chunk.segments});
  }
  forget(start);
}

}  // namespace shardlm
