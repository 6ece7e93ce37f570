#include "train/sharding/sharded_parameters.h"

#include <utility>

#include "train/sharding/flat_values.h"

namespace shardlm {

ShardedParameters::ShardedParameters(Device& device, Queue& queue, CommStream& stream,
                                     std::span<const Unit<FlatShape>> shapes,
                                     const ShardSettings& settings)
    : queue_(queue),
      stream_(stream),
      overlaps_(settings.overlap),
      memory_(device.allocate(lay_out_shards(shapes, settings).bytes(), MemoryUse::dense)),
      squares_memory_(device.allocate(std::ssize(shapes) * size_of(DType::f32), MemoryUse::dense)),
      layout_(lay_out_shards(shapes, settings, memory_.get())),
      gathers_(shapes.size()),
      gathered_units_(layout_.weight_slots),
      reductions_(layout_.gradient_slots) {}

ShardedParameters::~ShardedParameters() {
  try {
    stream_.drain();
  } catch (const std::exception&) {
    // A stream that has failed runs no more jobs, so the memory is free to go.
    return;
  }
}

void ShardedParameters::load(const ParameterSource& trained, const ParameterSource& frozen,
                             const OnProgress& on_progress) {
  TaskProgress progress(on_progress, loading_task, std::ssize(layout_.units));
  for (const Unit<FlatBuffer>& unit : layout_.units) {
    load_kept(queue_, unit.trained, trained, unit.trained.master);
    load_kept(queue_, unit.frozen, frozen, unit.frozen.master);
    if (unit.trained.sharding < Sharding::parameters) copy_from_master(unit.trained);
    progress.add(1);
  }
  queue_.sync();
}

void ShardedParameters::load_start(const ParameterSource& trained) {
  for (const Unit<FlatBuffer>& unit : layout_.units) {
    FlatBuffer whole = unit.trained;
    whole.kept = {0, whole.start.columns};
    load_kept(queue_, whole, trained, whole.start);
  }
}

void ShardedParameters::publish_all() {
  for (int64_t unit = 0; unit < std::ssize(layout_.units); ++unit) {
    publish(unit);
  }
}

void ShardedParameters::publish(int64_t unit) {
  const FlatBuffer& buffer = layout_.units.at(unit).trained;
  if (buffer.sharding == Sharding::parameters) {
    gathered_units_[unit % layout_.weight_slots].reset();
  } else if (buffer.sharding != Sharding::nothing) {
    gather(unit, buffer);
  }
}

void ShardedParameters::prefetch(int64_t unit) {
  const auto& [trained, frozen, quantized] = layout_.units.at(unit);
  std::optional<int64_t>& occupant = gathered_units_[unit % layout_.weight_slots];
  if (trained.sharding != Sharding::parameters || occupant == unit) return;
  if (occupant) stream_.wait(gathers_[*occupant]);
  occupant = unit;
  for (const FlatBuffer* buffer : {&trained, &frozen, &quantized}) {
    copy_from_master(*buffer);
    gather(unit, *buffer);
  }
}

void ShardedParameters::acquire(int64_t unit) {
  prefetch(unit);
  stream_.wait(gathers_.at(unit));
}

Gradients ShardedParameters::open_gradients(int64_t unit, Accumulation accumulation) {
  const FlatBuffer& buffer = layout_.units.at(unit).trained;
  Gradients gradients{buffer.weights, buffer.whole_gradient, !accumulation.is_first};
  if (buffer.sharding >= Sharding::gradients) {
    collect(reductions_[unit % layout_.gradient_slots]);
    gradients.accumulate = false;
  }
  return gradients;
}

void ShardedParameters::close_gradients(int64_t unit, Accumulation accumulation) {
  const FlatBuffer& buffer = layout_.units.at(unit).trained;
  if (buffer.whole_gradient.empty()) return;
  if (buffer.sharding >= Sharding::gradients) {
    reductions_[unit % layout_.gradient_slots] =
        Reduction{unit, reduce(buffer), !accumulation.is_first};
  } else if (accumulation.is_last && overlaps_) {
    reduce(buffer);
  } else if (accumulation.is_last) {
    postponed_.push_back(&buffer);
  }
}

ExactSum ShardedParameters::finish_gradients() {
  for (const FlatBuffer* buffer : std::exchange(postponed_, {})) {
    reduce(*buffer);
  }
  for (std::optional<Reduction>& reduction : reductions_) {
    collect(reduction);
  }
  stream_.drain();

  ExactSum sum;
  const int64_t units = std::ssize(layout_.units);
  const Tensor squares = Tensor::dense(squares_memory_.get(), DType::f32, 1, units);
  for (int64_t unit = 0; unit < units; ++unit) {
    const FlatBuffer& buffer = layout_.units[unit].trained;
    const Tensor own = buffer.gradient.slice_columns(buffer.own_among_kept());
    if (own.dtype == DType::f64) {
      queue_.run(AddSquares{own, &sum});
    } else {
      queue_.run(SumSquares{own, squares.slice_columns({unit, unit + 1})});
    }
  }
  // On the grid, these stay zeros.
  std::vector<float> parts(units);
  queue_.download(squares, Tensor::dense(parts.data(), DType::f32, 1, units));
  queue_.sync();
  for (const float part : parts) {
    sum.add(part);
  }
  return sum;
}

void ShardedParameters::gather(int64_t unit, const FlatBuffer& buffer) {
  if (buffer.weights.empty()) return;
  gathers_[unit] = stream_.submit(
      [&buffer](TensorLink& link) { link.all_gather_columns(buffer.weights, buffer.shares); });
}

CommStream::Ticket ShardedParameters::reduce(const FlatBuffer& buffer) {
  return stream_.submit([&buffer](TensorLink& link) {
    link.reduce_scatter(buffer.whole_gradient, buffer.shares);
    if (buffer.sharding == Sharding::nothing) {
      link.all_gather_columns(buffer.whole_gradient, buffer.shares);
    }
  });
}

void ShardedParameters::copy_from_master(const FlatBuffer& buffer) {
  const Tensor target = buffer.weights.slice_columns(buffer.kept);
  if (target.empty() || target.data == buffer.master.data) return;
  // Only the host has quantized matrices.
  if (target.dtype == DType::i32) {
    queue_.upload(buffer.master, target);
  } else {
    queue_.run(Convert{.input = buffer.master, .output = target});
  }
}

void ShardedParameters::collect(std::optional<Reduction>& reduction) {
  if (!reduction) return;
  stream_.wait(reduction->ticket);
  const FlatBuffer& buffer = layout_.units[reduction->unit].trained;
  queue_.run(Convert{buffer.whole_gradient.slice_columns(buffer.own), reduction->accumulate,
                     buffer.gradient});
  reduction.reset();
}

}  // namespace shardlm
