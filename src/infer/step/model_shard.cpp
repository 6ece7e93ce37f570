#include "infer/step/model_shard.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "comm/profiled.h"
#include "infer/sample/logit_summary.h"

namespace shardlm {
namespace {

// For the shapes of step that come again and again: a token for each sequence, or one short run.
// Steps with one key differ only in what is on the device.
std::optional<int64_t> replay_key(const StepPlan& plan) {
  const int64_t tokens = std::ssize(plan.tokens);
  const int64_t runs = std::ssize(plan.runs);
  const int64_t predictions = std::ssize(plan.predicting);
  const bool recurs = runs == 1 ? tokens <= short_step_tokens
                                : tokens == runs && (predictions == tokens || predictions == 0);
  if (!recurs || plan.first_logit_row != 0 || !plan.adapters.empty()) return std::nullopt;
  const int64_t is_of_head = plan.hidden_rows.empty() ? 0 : 1;
  return (is_of_head << 60) | (tokens << 40) | (runs << 20) | predictions;
}

bool adapts_experts(const WeightLayout& weights) {
  return std::ranges::any_of(weights.layers, [](const LayerWeights& layer) {
    const auto* experts = layer.experts();
    return experts != nullptr && std::ranges::any_of(experts->banks, [](const ExpertBank& bank) {
             return !bank.up.terms.empty() || !bank.down.terms.empty();
           });
  });
}

}  // namespace

ModelShard::ModelShard(Device& device, Queue& queue, TensorLink& link, const ModelSpec& spec,
                       ResidentWeights weights, const Settings& settings)
    : spec_(spec),
      settings_(settings),
      queue_(queue),
      link_(link),
      weights_(std::move(weights)),
      gathers_logits_(!LogitSummary::is_shared_work(device, logit_columns())),
      rounds_gathered_inputs_(settings.rounds_gathered_inputs && device.is_host()),
      adapts_experts_(adapts_experts(weights_.layout())),
      activation_memory_(device.allocate(
          lay_out_activations(spec, weights_.layout(), settings.limits).bytes, MemoryUse::sparse)),
      activations_(
          lay_out_activations(spec, weights_.layout(), settings.limits, activation_memory_.get())),
      kv_memory_(device.allocate(lay_out_kv_cache(weights_.layout(), settings.cache).bytes,
                                 MemoryUse::growing)),
      cache_(lay_out_kv_cache(weights_.layout(), settings.cache, kv_memory_.get())),
      input_(device, settings.limits, settings.context, spec.first_lending_layer().has_value()) {
  for (size_t rope = 0; rope < spec.ropes.size(); ++rope) {
    std::vector<float> frequencies = spec.ropes[rope].frequencies;
    queue_.upload(Tensor::dense(frequencies.data(), DType::f32, 1, std::ssize(frequencies)),
                  activations_.frequencies[rope]);
  }
}

void ModelShard::run(const StepPlan& plan) {
  const StepTensors step = begin_step(plan);
  run_or_replay(plan, [this, &step] {
    InferencePass pass = pass_over(step);
    decoder().forward(pass);
  });
}

void ModelShard::run_layers(const StepPlan& plan, std::vector<float>& residual) {
  InferencePass pass = pass_over(begin_step(plan));
  const Value input = settings_.partition.stage == 0
                          ? decoder().embed(pass)
                          : Value{upload(residual, activations_.residual)};
  const Tensor output =
      decoder().blocks(pass, input).tensor.slice_columns({0, spec_.carried_columns()});
  residual.resize(output.rows * output.columns);
  if (settings_.partition.rank == 0 && !output.empty()) {
    queue_.download(output,
                    Tensor::dense(residual.data(), DType::f32, output.rows, output.columns));
  }
  queue_.sync();
}

void ModelShard::run_head(const StepPlan& plan, std::vector<float>& residual) {
  const bool has_all_rows = spec_.keeps_all_rows();
  InferencePass pass = pass_over(has_all_rows ? input_.upload(queue_, plan)
                                              : StepTensors{.first_logit_row = plan.first_logit_row,
                                                            .adapters = plan.adapters});
  decoder().head(
      pass, {upload(residual, has_all_rows ? activations_.residual : activations_.predicting)});
}

void ModelShard::run_prediction_head(const StepPlan& plan) {
  if (const std::optional<AssistantWeights>& assistant = weights_.layout().assistant) {
    // Its runs are at the last position that has keys.
    InferencePass pass = pass_over(input_.upload(queue_, plan, /*rope_lead=*/1));
    const OuterWeights& outer = weights_.layout().outer;
    return assistant->forward(pass, pass.embed(outer.embedding, outer.embedding_scale));
  }
  const StepTensors step = input_.upload(queue_, plan);
  run_or_replay(plan, [this, &step] {
    const PredictionHeadWeights& head = weights_.layout().prediction_head.value();
    InferencePass pass = pass_over(step);
    const Value residual = head.forward(pass, decoder().embed(pass));
    pass.begin_part("head");
    pass.predict(residual, head.final_norm, weights_.layout().outer.head);
  });
}

void ModelShard::run_or_replay(const StepPlan& plan, const std::function<void()>& work) {
  const std::optional<int64_t> key = replay_key(plan);
  if (key && link_.is_replayable() && !adapts_experts_) {
    queue_.replay(*key, work);
  } else {
    work();
  }
}

StepTensors ModelShard::begin_step(const StepPlan& plan) {
  mark_phase(queue_, plan.reads_prompt() ? "prompt" : "generation");
  invariant(std::ssize(plan.tokens) <= settings_.limits.tokens &&
                plan.first_logit_row + std::ssize(plan.predicting) <= settings_.limits.logit_rows(),
            "a step is within the limits");
  for (const int32_t page : plan.wiped_pages) {
    wipe_page(page, /*of_local_layers=*/false);
  }
  wipe_begun_window_pages(plan);
  return input_.upload(queue_, plan);
}

void ModelShard::wipe_page(int32_t page, bool of_local_layers) {
  for (const auto& [index, layer] : cache_.layers) {
    const int64_t bytes = layer.pages.shape.page_bytes();
    if (bytes == 0 || layer.is_local != of_local_layers) continue;
    queue_.run(Clear{Tensor::dense(layer.pages.data + (page * bytes), DType::f32, 1,
                                   bytes / size_of(DType::f32))});
  }
}

// A prompt passes its window pages on before its logits show whether it is finite, and zero times
// what it left may be NaN. So a page is zeroed unless its first run fills it.
void ModelShard::wipe_begun_window_pages(const StepPlan& plan) {
  for (size_t index = 0; index < plan.window_origins.size(); ++index) {
    const Run& run = plan.runs[index];
    const int64_t end = run.position + run.tokens;
    if (end % page_tokens == 0 || end % page_tokens > run.tokens) continue;
    wipe_page(plan.window_pages[plan.window_origins[index] + (end / page_tokens)],
              /*of_local_layers=*/true);
  }
}

InferencePass ModelShard::pass_over(const StepTensors& step) {
  return {{queue_, link_, settings_.partition.rank, spec_, activations_, cache_, gathers_logits_,
           rounds_gathered_inputs_},
          step};
}

Tensor ModelShard::upload(std::vector<float>& residual, const Tensor& storage) {
  const Tensor target = storage.slice_rows({0, std::ssize(residual) / storage.columns});
  if (!target.empty()) {
    queue_.upload(Tensor::dense(residual.data(), DType::f32, target.rows, target.columns), target);
  }
  return target.slice_columns({0, spec_.residual_columns()});
}

}  // namespace shardlm
