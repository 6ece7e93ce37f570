#include "infer/step/workspace.h"

#include <algorithm>

#include "device/arena.h"

namespace shardlm {
namespace {

// The most that a token needs of each tensor.
struct Widths {
  int64_t projected = 0;
  int64_t gathered = 0;
  int64_t reduced = 0;
  int64_t unactivated = 0;
  int64_t activated = 0;
  int64_t choices = 0;
  int64_t experts = 0;

  void fit(const LowRankTerm& term) { reduced = std::max(reduced, term.a.shape.outputs); }

  void fit_activation(int64_t inputs, int64_t outputs) {
    unactivated = std::max(unactivated, inputs);
    activated = std::max(activated, outputs);
  }

  void fit(const AttentionWeights& attention) {
    projected = std::max(projected, attention.qkv.matrix.shape.outputs);
    gathered = std::max(gathered, attention.outputs.total());
    fit(attention.qkv.term);
    fit(attention.output.term);
  }

  void fit(const DeltaNetWeights& net) {
    projected =
        std::max(projected, net.inputs.matrix.shape.outputs + net.controls.matrix.shape.outputs);
    gathered = std::max(gathered, net.outputs.total());
    fit(net.inputs.term);
    fit(net.controls.term);
    fit(net.output.term);
  }

  void fit(const DenseMlpWeights& mlp) {
    gathered = std::max(gathered, mlp.up.outputs.total());
    fit(mlp.up.term);
    fit(mlp.down.term);
    if (mlp.up.term.empty()) return;
    const int64_t rows = mlp.up.matrix.shape.outputs;
    fit_activation(rows, std::min(rows, mlp.up.outputs.total()));
  }

  void fit(const ExpertBank& bank) {
    for (const AdaptedExpert& adapted : bank.adapted) {
      fit(adapted.up);
      fit(adapted.down);
    }
    const MatrixShape& up = bank.up.front().shape;
    if (up.gated) return;
    projected = std::max(projected, up.columns);
    fit_activation(bank.choices.size() * up.outputs, bank.choices.size() * up.outputs / 2);
  }

  void fit(const ExpertsWeights& mixture) {
    experts = std::max(experts, mixture.router.matrix.shape.outputs);
    projected = std::max(projected, experts);
    choices = std::max(choices, mixture.chosen + mixture.shared);
    fit(mixture.router.term);
    int64_t hidden = 0;
    for (const ExpertBank& bank : mixture.banks) {
      hidden += bank.choices.size() * bank.hidden.total();
      fit(bank);
    }
    gathered = std::max(gathered, hidden);
  }
};

}  // namespace

Activations lay_out_activations(const ModelSpec& spec, const WeightLayout& weights,
                                StepLimits limits, std::byte* memory) {
  Widths widths;
  for (const LayerWeights& layer : weights.layers) {
    const auto fit = [&](const auto& part) { widths.fit(part); };
    std::visit(fit, layer.mixer);
    std::visit(fit, layer.mlp);
    if (layer.mixer_output_norm.kind != NormKind::none ||
        layer.mlp_output_norm.kind != NormKind::none) {
      widths.projected = std::max(widths.projected, spec.hidden);
    }
  }

  Arena arena(memory);
  const DType rounded = activation_dtype(weights.format);
  Activations activations{
      .residual = arena.take(DType::f32, limits.tokens, spec.hidden),
      .projected = arena.take(DType::f32, limits.tokens, widths.projected),
      .gathered = arena.take(rounded, limits.tokens, widths.gathered),
      .reduced = arena.take(DType::f32, limits.tokens, widths.reduced),
      .unactivated = arena.take(DType::f32, limits.tokens, widths.unactivated),
      .activated =
          arena.take(DType::f32, limits.tokens, rounded == DType::f32 ? 0 : widths.activated),
      .choices = {arena.take(DType::i32, 1, widths.experts == 0 ? 0 : widths.experts + 1),
                  arena.take(DType::i32, 1, limits.tokens * widths.choices),
                  arena.take(DType::f32, 1, limits.tokens * widths.choices)},
      .predicting = arena.take(DType::f32, limits.sequences, spec.hidden),
      .logits = arena.take(DType::f32, limits.sequences, weights.outer.head.outputs.total()),
  };
  for (const RopeSpec& rope : spec.ropes) {
    const int64_t pairs = std::ssize(rope.frequencies);
    activations.frequencies.push_back(arena.take(DType::f32, 1, pairs));
    activations.rotations.push_back(arena.take(DType::f32, limits.tokens, 2 * pairs));
  }
  activations.bytes = arena.used_bytes();
  return activations;
}

}  // namespace shardlm
