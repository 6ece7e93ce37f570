#include "infer/tp_decoder.h"

#include <algorithm>

#include "comm/exchange.h"
#include "comm/memory_limits.h"
#include "comm/profiled.h"
#include "infer/inference_pass.h"
#include "model/decoder.h"

namespace shardlm {
namespace {

// Ranks that draw on one memory share its budget, and all take the smallest cache among them.
int64_t agree_on_kv_pages(const Device& device, Communicator& communicator, const ModelSpec& spec,
                          const DecoderSettings& settings) {
  invariant(std::ssize(settings.shares) == communicator.size(), "every rank has a share");
  KvDemand demand = settings.kv;
  demand.most_pages = std::min(demand.most_pages, max_kv_pages);
  int64_t pages = max_kv_pages;
  check_memory_limits(communicator, device, [&](std::span<const int> ranks, const auto& budget) {
    const auto needs_in = [&](WeightFormat format) {
      std::vector<RankMemory> needs;
      for (const int rank : ranks) {
        const WeightLayout weights = lay_out_weights(spec, format, {rank, settings.shares});
        needs.push_back(plan_rank_memory(spec, weights, settings.limits, device.is_host()));
      }
      return needs;
    };
    pages = std::min(pages, fit_kv_pages(needs_in, budget, settings.format, demand));
  });
  return std::ranges::min(all_gather_values(communicator, pages));
}

void broadcast_plan(Communicator& communicator, StepPlan& plan) {
  if (communicator.size() == 1) return;
  // Between steps rank 0 may wait for a person, or for its output to be read.
  communicator.broadcast_when_ready(std::as_writable_bytes(std::span(&plan.first_logit_row, 1)), 0);
  broadcast_sequence(communicator, plan.tokens, 0);
  broadcast_sequence(communicator, plan.runs, 0);
  broadcast_sequence(communicator, plan.pages, 0);
  broadcast_sequence(communicator, plan.predicting, 0);
  broadcast_sequence(communicator, plan.wiped_pages, 0);
}

}  // namespace

StepLimits default_step_limits(bool on_host) {
  return {.tokens = on_host ? 512 : 2048};
}

TpDecoder::TpDecoder(Device& device, Communicator& communicator, ModelSpec spec,
                     const ParameterSource& parameters, const DecoderSettings& settings)
    : device_(device),
      communicator_(communicator),
      spec_(std::move(spec)),
      settings_(settings),
      queue_(device.create_queue()),
      link_(link_ranks(communicator, device, *queue_)),
      kv_pages_(agree_on_kv_pages(device, communicator, spec_, settings)),
      weights_(device, *queue_, spec_, parameters, settings.format,
               {communicator.rank(), settings.shares}),
      input_(device, limits(), context()),
      scheduler_(limits(), {kv_pages_, settings.kv.idle_pages}) {
  allocate_workspace();
  sync();
}

void TpDecoder::allocate_workspace() {
  const WeightLayout& weights = weights_.layout();
  activation_memory_ =
      device_.allocate(lay_out_activations(spec_, weights, limits()).bytes, MemoryUse::sparse);
  activations_ = lay_out_activations(spec_, weights, limits(), activation_memory_.get());
  kv_memory_ = device_.allocate(lay_out_kv_cache(weights, kv_pages_).bytes, MemoryUse::sparse);
  cache_ = lay_out_kv_cache(weights, kv_pages_, kv_memory_.get());

  for (size_t rope = 0; rope < spec_.ropes.size(); ++rope) {
    std::vector<float>& frequencies = spec_.ropes[rope].frequencies;
    queue_->upload(Tensor::dense(frequencies.data(), DType::f32, 1, std::ssize(frequencies)),
                   activations_.frequencies[rope]);
  }
}

bool TpDecoder::step() {
  if (communicator_.rank() == 0) scheduler_.plan_step(plan_, predicted_);
  return share_and_run_plan();
}

bool TpDecoder::step(const StepPlan& plan) {
  plan_ = plan;
  return share_and_run_plan();
}

bool TpDecoder::share_and_run_plan() {
  broadcast_plan(communicator_, plan_);
  if (plan_.empty()) return false;
  mark_phase(*queue_, plan_.tokens.size() == plan_.runs.size() ? "generation" : "prompt");
  const int64_t tokens = std::ssize(plan_.tokens);
  const int64_t predictions = std::ssize(plan_.predicting);
  invariant(tokens <= limits().tokens && plan_.first_logit_row + predictions <= limits().sequences,
            "a step is within the limits");

  for (const int32_t page : plan_.wiped_pages) {
    wipe_page(page);
  }
  const StepTensors tensors = input_.upload(*queue_, plan_);
  const auto forward = [this, &tensors] {
    InferencePass pass({*queue_, *link_, communicator_.rank(), spec_, activations_, cache_},
                       tensors);
    Decoder(weights_, {0, std::ssize(spec_.layers)}).forward(pass);
  };
  // Steps of one new token for each sequence differ only in what is on the device.
  const bool generates = tokens == std::ssize(plan_.runs) && tokens == predictions;
  if (generates && plan_.first_logit_row == 0 && link_->is_replayable()) {
    queue_->replay(tokens, forward);
  } else {
    forward();
  }
  return true;
}

void TpDecoder::wipe_page(int32_t page) {
  for (const auto& [shape, data] : cache_.layers) {
    const int64_t words = shape.page_bytes() / size_of(DType::i32);
    if (words == 0) continue;
    std::vector<int32_t> zeros(words);
    queue_->upload(Tensor::dense(zeros.data(), DType::i32, 1, words),
                   Tensor::dense(data + (page * shape.page_bytes()), DType::i32, 1, words));
  }
}

Predictions TpDecoder::take_predictions() {
  handed_over_.clear();
  std::swap(handed_over_, predicted_);
  return {handed_over_, logits({0, std::ssize(handed_over_)})};
}

void TpDecoder::reset_generate_progress() {
  scheduler_.forget_progress();
  predicted_.clear();
}

void TpDecoder::forward_context() {
  while (step()) {
  }
}

void TpDecoder::sync() {
  queue_->sync();
  communicator_.barrier();
}

int64_t TpDecoder::context() const {
  return std::min(settings_.max_context.value_or(spec_.context), kv_pages_ * page_tokens);
}

}  // namespace shardlm
