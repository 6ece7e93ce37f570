// One run's view of a DeltaRule's tensors, and of the slots that hold its states.
//
// A slot has each head's matrix, and then the convolution's latest inputs and the journal's, oldest
// first, and the journal's controls.
#pragma once

#include "device/cuda/common.h"
#include "device/ops/delta_rule.h"

namespace shardlm::gpu {

// Tokens count from the run's first, so those that it replays are negative. No kernel writes the
// runs, so this can be made before earlier kernels have ended.
class RecurrentSequence {
 public:
  // Between the kernels a token has a row of scratch memory. Each run's rows start with room for
  // the most tokens that it can replay.
  static constexpr int spare_rows = max_tentative_tokens;

  static int64_t scratch_rows(const DeltaRule& job) {
    return job.inputs.rows + (spare_rows * job.runs.rows);
  }

  GPU_FUNCTION RecurrentSequence(const DeltaRule& job, int index)
      : run(*reinterpret_cast<const Run*>(row_of<int32_t>(job.runs, index))),
        slots(*reinterpret_cast<const StateRun*>(row_of<int32_t>(job.state_runs, index))),
        first_row(run.first_token + (spare_rows * (index + 1))),
        job_(job) {}

  // The run that owns a row. The whole warp calls it.
  static GPU_FUNCTION RecurrentSequence at_row(const DeltaRule& job, int row) {
    uint32_t owner = 0;
    for (int index = lane_index(); index < job.runs.rows; index += warp_lanes) {
      if (RecurrentSequence(job, index).first_row - spare_rows <= row) owner = index;
    }
    return {job, static_cast<int>(warp_max_bits(owner))};
  }

  GPU_FUNCTION int settled() const { return run.tokens - slots.tentative; }

  GPU_FUNCTION float* matrix(int32_t slot, int64_t head) const {
    return reinterpret_cast<float*>(job_.states.data + (slot * shape().slot_bytes())) +
           (head * shape().head_floats());
  }

  // The convolution's input. Null stands for zeros.
  GPU_FUNCTION const float* input(int token) const {
    if (token >= 0) return row_of<float>(job_.inputs, run.first_token + token);
    if (slots.source == no_slot) return nullptr;
    return history(slots.source, token + slots.replayed + shape().taps - 1);
  }

  GPU_FUNCTION const float* controls(int token) const {
    if (token >= 0) return row_of<float>(job_.controls, run.first_token + token);
    return journaled_controls(slots.source, token + slots.replayed);
  }

  // The channels, and then the controls.
  static constexpr int64_t remembered_columns(const StateShape& shape) {
    return shape.channels() + (2 * shape.value_heads);
  }

  // Gives one of those columns to the slots that the run writes.
  GPU_FUNCTION void remember(int column) const {
    if (slots.saved != no_slot) remember(column, slots.saved, slots.saved_after, 0);
    remember(column, slots.target, settled(), slots.tentative);
  }

  Run run;
  StateRun slots;
  int first_row;

 private:
  GPU_FUNCTION const StateShape& shape() const { return job_.states.shape; }

  GPU_FUNCTION float* history(int32_t slot, int64_t row) const {
    return matrix(slot, shape().value_heads) + (row * shape().channels());
  }

  GPU_FUNCTION float* journaled_controls(int32_t slot, int64_t row) const {
    return history(slot, shape().input_rows()) + (row * 2 * shape().value_heads);
  }

  // For a state after `taken` tokens, with the `tentative` that follow in its journal. Oldest
  // first, so that a slot may be its own source.
  GPU_FUNCTION void remember(int column, int32_t slot, int taken, int tentative) const {
    const auto earlier = static_cast<int>(shape().taps) - 1;
    const int64_t control = column - shape().channels();
    if (control < 0) {
      for (int row = 0; row < earlier + tentative; ++row) {
        const float* source = input(taken - earlier + row);
        history(slot, row)[column] = source == nullptr ? 0.0F : source[column];
      }
    } else if (column < remembered_columns(shape())) {
      for (int row = 0; row < tentative; ++row) {
        journaled_controls(slot, row)[control] = controls(taken + row)[control];
      }
    }
  }

  const DeltaRule& job_;
};

}  // namespace shardlm::gpu
