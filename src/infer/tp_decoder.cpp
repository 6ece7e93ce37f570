#include "infer/tp_decoder.h"

#include <algorithm>

#include "base/error.h"
#include "infer/agreement.h"
#include "infer/weight_loading.h"

namespace shardlm {

StepLimits default_step_limits(bool on_host) {
  if (on_host) return {.tokens = 512};
  // Rows for a draft even with no drafter, as they bear on how tokens are batched.
  return {.tokens = 2048, .spare_rows = short_step_tokens - 1};
}

TpDecoder::TpDecoder(Device& device, Communicator& communicator, ModelSpec spec,
                     const ParameterSource& parameters, const DecoderSettings& settings,
                     const OnProgress& on_progress)
    : device_(device),
      communicator_(communicator),
      spec_(std::move(spec)),
      settings_(settings),
      partition_(agree_on_partition(device, communicator, spec_, parameters, settings)),
      stage_ranks_(ranks_by_stage(communicator.size(), settings.stages)),
      own_stage_(settings.stages > 1 ? communicator.subgroup(partition_.stage) : nullptr),
      own_queue_(settings.queue == nullptr ? device.create_queue() : nullptr),
      queue_(own_queue_ ? own_queue_.get() : settings.queue),
      link_(link_ranks(stage(), device, *queue_)),
      cache_shape_(cache_shape_of(spec_)),
      cache_size_(agree_on_cache(device, communicator, spec_, settings)),
      shard_(device, *queue_, *link_, spec_,
             load_weights({device, *queue_, communicator, stage(), *link_, partition_}, spec_,
                          parameters, settings.format, settings.weight_cache.get(), on_progress),
             {partition_, limits(), cache_size_, context()}),
      summary_(device, *queue_, stage(), shard_.logits(), shard_.logit_columns()),
      scheduler_(limits(), {cache_shape_, cache_size_, settings.cache_range(spec_).idle}) {
  queue().sync();
  communicator.barrier();
}

bool TpDecoder::step() {
  if (communicator_.rank() != 0) return follow();
  if (advance(settings_.stages)) return true;
  release();
  return false;
}

void TpDecoder::reset_generate_progress() {
  abandon_steps();
  scheduler_.forget_progress();
}

void TpDecoder::forward_context() {
  lead([this] { advance_to_end(settings_.stages); });
}

// With nothing to follow it, a step cut in parts would only read the weights once for each.
void TpDecoder::forward_generate() {
  lead([this] { advance_to_end(1); });
}

void TpDecoder::lead(const std::function<void()>& work) {
  if (communicator_.rank() == 0) {
    work();
    release();
    return;
  }
  while (follow()) {
  }
}

void TpDecoder::sync() {
  lead([] {});
  queue().sync();
  communicator_.barrier();
}

void TpDecoder::abandon_steps() {
  while (end_step()) {
  }
  predicted_.clear();
  ended_.reset();
  filled_rows_ = 0;
}

bool TpDecoder::end_step() {
  if (under_way_.empty()) return false;
  end_oldest_step();
  return true;
}

std::span<const Prediction> TpDecoder::take_predictions() {
  const auto end = predicted_.begin() + std::exchange(filled_rows_, 0);
  handed_over_.assign(predicted_.begin(), end);
  predicted_.erase(predicted_.begin(), end);
  return handed_over_;
}

void TpDecoder::run_prediction_head(const StepPlan& plan) {
  message_.reset(StepMessage::Kind::draft);
  message_.plan = plan;
  broadcast_.share(stage(), message_);
  carry_out(message_);
}

const LogitSummary& TpDecoder::summarize_logits(int64_t count,
                                                std::span<const int32_t> requested_ids) {
  message_.reset(StepMessage::Kind::summary);
  message_.count = static_cast<int32_t>(count);
  message_.requested_ids.assign(requested_ids.begin(), requested_ids.end());
  if (!shard_.gathers_logits()) broadcast_.share(stage(), message_);
  carry_out(message_);
  return summary_;
}

void TpDecoder::copy_piece(PieceCopy copy, std::span<std::byte> whole) {
  message_.reset(StepMessage::Kind::copy);
  message_.piece_copy = copy;
  announce();
  transfer().lead(copy, whole);
}

PieceTransfer& TpDecoder::transfer() {
  if (transfer_) return *transfer_;
  invariant(device_.is_host(), "pieces are copied from the host's memory");
  std::vector<Partition> cuts;
  cuts.reserve(communicator_.size());
  for (int rank = 0; rank < communicator_.size(); ++rank) {
    cuts.push_back(settings_.partition(rank));
  }
  return transfer_.emplace(communicator_, queue(), shard_.cache(), spec_, settings_.format, cuts);
}

int64_t TpDecoder::context() const {
  return std::min(settings_.max_context.value_or(spec_.context), cache_size_.pages * page_tokens);
}

Traffic TpDecoder::traffic() const {
  const Traffic between_stages = own_stage_ ? communicator_.traffic() : Traffic{};
  Traffic within_stage = stage().traffic();
  if (!device_.is_host()) within_stage.seconds = link_->seconds_spent();
  return between_stages + within_stage;
}

int TpDecoder::first_rank_of_stage(int offset) const {
  const int stage = (partition_.stage + offset + settings_.stages) % settings_.stages;
  return static_cast<int>(stage_ranks_.share(stage).begin);
}

bool TpDecoder::advance(int64_t depth) {
  message_.reset(StepMessage::Kind::step);
  scheduler_.plan_step(message_.plan, predicted_, depth);
  if (!message_.plan.empty()) {
    start_step();
    return true;
  }
  return end_step();
}

bool TpDecoder::follow() {
  const bool is_first_of_stage = partition_.rank == 0;
  if (is_first_of_stage)
    broadcast_.receive_when_ready(communicator_, message_, first_rank_of_stage(-1));
  broadcast_.share(stage(), message_);
  carry_out(message_);

  const bool is_release = message_.kind == StepMessage::Kind::release;
  const int next = first_rank_of_stage(1);
  const bool ends_here = next == 0 && (is_release || message_.kind == StepMessage::Kind::copy);
  if (is_first_of_stage && !ends_here) {
    // The head needs no more of the plan than that.
    if (next == 0 && !spec_.keeps_all_rows()) message_.plan = {.adapters = message_.plan.adapters};
    // Rank 0 may be waiting for its output to be read, with the whole ring held up behind it.
    broadcast_.send_when_ready(communicator_, message_, next);
  }
  return !is_release;
}

void TpDecoder::advance_to_end(int64_t depth) {
  while (advance(depth)) {
  }
}

void TpDecoder::release() {
  while (end_step()) {
  }
  message_.reset(StepMessage::Kind::release);
  announce();
}

void TpDecoder::announce() {
  invariant(under_way_.empty(), "the ring of stages is empty");
  broadcast_.share(stage(), message_);
  if (own_stage_) broadcast_.send(communicator_, message_, first_rank_of_stage(1));
}

void TpDecoder::start_step() {
  const StepPlan& plan = message_.plan;
  under_way_.push_back({.runs = plan.runs,
                        .sequences = {scheduler_.planned().begin(), scheduler_.planned().end()},
                        .tokens = std::ssize(plan.tokens),
                        .predicting = plan.predicting,
                        .reads_prompt = plan.reads_prompt()});
  broadcast_.share(stage(), message_);
  carry_out(message_);
  if (!own_stage_) return record_end();
  // A send may wait for its receive, so a full ring has to be emptied at its end first.
  const bool is_full = std::ssize(under_way_) == settings_.stages;
  if (is_full) take_back_step();
  broadcast_.send(communicator_, message_, first_rank_of_stage(1));
  if (is_full) run_head();
}

void TpDecoder::end_oldest_step() {
  take_back_step();
  run_head();
}

void TpDecoder::take_back_step() {
  broadcast_.receive(communicator_, returned_, first_rank_of_stage(-1));
}

void TpDecoder::run_head() {
  if (!returned_.residual.empty()) {
    returned_.kind = StepMessage::Kind::head;
    returned_.plan.first_logit_row = static_cast<int32_t>(filled_rows_);
    broadcast_.share(stage(), returned_);
    carry_out(returned_);
  }
  record_end();
}

void TpDecoder::record_end() {
  filled_rows_ += std::ssize(under_way_.front().predicting);
  ended_ = std::move(under_way_.front());
  under_way_.pop_front();
}

void TpDecoder::carry_out(StepMessage& message) {
  switch (message.kind) {
    case StepMessage::Kind::step:
      return own_stage_ ? shard_.run_layers(message.plan, message.residual)
                        : shard_.run(message.plan);
    case StepMessage::Kind::head:
      return shard_.run_head(message.plan, message.residual);
    case StepMessage::Kind::draft:
      return shard_.run_prediction_head(message.plan);
    case StepMessage::Kind::summary:
      return summary_.make(message.count, message.requested_ids);
    case StepMessage::Kind::copy:
      return transfer().follow(message.piece_copy);
    case StepMessage::Kind::release:
      return;
  }
}

}  // namespace shardlm
