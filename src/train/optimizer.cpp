#include "train/optimizer.h"

#include <algorithm>
#include <cmath>

#include "train/sharding/flat_values.h"

namespace shardlm {
namespace {

// Returns the bytes used.
int64_t lay_out_state(const ShardLayout& layout, int64_t kinds, std::byte* memory,
                      std::vector<Tensor>& state) {
  Arena arena(memory);
  state.clear();
  for (const Unit<FlatBuffer>& unit : layout.units) {
    const int64_t kept = unit.trained.kept.size();
    state.push_back(arena.take(DType::f32, kinds, round_up(kept, 64)).slice_columns({0, kept}));
  }
  return arena.used_bytes();
}

Tensor row_of(const Tensor& tensor, int64_t row) {
  return tensor.slice_rows({row, row + 1});
}

struct Stretch {
  Range columns;
  bool decays = false;
};

// The buffer's kept elements, in as few stretches as weight decay allows.
std::vector<Stretch> stretches_of(const FlatBuffer& buffer, const OptimizerSettings& settings) {
  std::vector<Stretch> stretches;
  for (const FlatEntry& entry : buffer.shape.entries) {
    const int64_t end = std::min(entry.elements().end, buffer.kept.end) - buffer.kept.begin;
    const int64_t begin = stretches.empty() ? 0 : stretches.back().columns.end;
    if (end <= begin) continue;
    const bool decays =
        settings.weight_decay != 0 && (settings.decays_vectors || !entry.parameter.is_vector);
    if (stretches.empty() || stretches.back().decays != decays) {
      stretches.push_back({{begin, end}, decays});
    }
    stretches.back().columns.end = end;
  }
  return stretches;
}

}  // namespace

std::vector<std::string_view> state_kinds(const OptimizerSettings& settings) {
  if (settings.kind == OptimizerKind::adamw) return {"first_moment", "second_moment"};
  if (settings.momentum != 0) return {"velocity"};
  return {};
}

Optimizer::Optimizer(Device& device, Queue& queue, ShardedParameters& parameters,
                     const OptimizerSettings& settings)
    : queue_(queue), parameters_(parameters), settings_(settings), kinds_(state_kinds(settings)) {
  const int64_t bytes = lay_out_state(parameters.layout(), std::ssize(kinds_), nullptr, state_);
  if (bytes == 0) return;
  memory_ = device.allocate(bytes, MemoryUse::dense);
  lay_out_state(parameters.layout(), std::ssize(kinds_), memory_.get(), state_);
}

void Optimizer::step(int64_t steps_done, double learning_rate, double grad_norm) {
  Update common{.learning_rate = static_cast<float>(learning_rate)};
  if (settings_.max_grad_norm > 0) {
    // As in PyTorch's clip_grad_norm_.
    common.gradient_scale =
        static_cast<float>(std::min(1.0, settings_.max_grad_norm / (grad_norm + 1e-6)));
  }
  Update decaying = common;
  const bool is_decoupled = settings_.kind == OptimizerKind::adamw && settings_.decouples_decay;
  (is_decoupled ? decaying.decoupled_decay : decaying.coupled_decay) =
      static_cast<float>(settings_.weight_decay);

  for (int64_t unit = 0; unit < std::ssize(state_); ++unit) {
    const FlatBuffer& buffer = parameters_.layout().units[unit].trained;
    for (const auto& [columns, decays] : stretches_of(buffer, settings_)) {
      update(unit, columns, decays ? decaying : common, steps_done);
    }
    parameters_.publish(unit);
  }
}

void Optimizer::update(int64_t unit, Range columns, Update common, int64_t steps_done) {
  const FlatBuffer& buffer = parameters_.layout().units[unit].trained;
  common.weights = buffer.master.slice_columns(columns);
  common.gradient = buffer.gradient.slice_columns(columns);
  if (buffer.sharding < Sharding::parameters && buffer.weights.dtype != DType::f32) {
    common.rounded = buffer.weights.slice_columns(buffer.kept).slice_columns(columns);
  }
  const auto state = [&](int64_t kind) {
    return kinds_.empty() ? Tensor{} : row_of(state_[unit], kind).slice_columns(columns);
  };
  if (settings_.kind == OptimizerKind::sgd) {
    queue_.run(SgdUpdate{common, state(0), static_cast<float>(settings_.momentum)});
    return;
  }
  const auto correction = [&](double beta) {
    return static_cast<float>(1 - std::pow(beta, static_cast<double>(steps_done + 1)));
  };
  queue_.run(AdamUpdate{.update = common,
                        .first = state(0),
                        .second = state(1),
                        .beta1 = settings_.beta1,
                        .beta2 = settings_.beta2,
                        .epsilon = static_cast<float>(settings_.epsilon),
                        .first_correction = correction(settings_.beta1),
                        .second_correction = correction(settings_.beta2)});
}

std::vector<StateSlice> Optimizer::own_state() const {
  std::vector<StateSlice> slices;
  for (int64_t unit = 0; unit < std::ssize(state_); ++unit) {
    const FlatBuffer& buffer = parameters_.layout().units[unit].trained;
    append_own_slices(buffer, weights_kind, buffer.master, slices);
    for (int64_t kind = 0; kind < std::ssize(kinds_); ++kind) {
      append_own_slices(buffer, kinds_[kind], row_of(state_[unit], kind), slices);
    }
  }
  return slices;
}

void Optimizer::restore(const SavedCheckpoint& checkpoint) {
  for (int64_t kind = 0; kind < std::ssize(kinds_); ++kind) {
    const auto source = saved_values(checkpoint, kinds_[kind]);
    for (int64_t unit = 0; unit < std::ssize(state_); ++unit) {
      load_kept(queue_, parameters_.layout().units[unit].trained, *source,
                row_of(state_[unit], kind));
    }
  }
  queue_.sync();
}

}  // namespace shardlm
