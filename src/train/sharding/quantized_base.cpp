#include "train/sharding/quantized_base.h"

#include "comm/exchange.h"
#include "infer/calibration.h"

namespace shardlm {

MeasuredInputs calibrate_base(Communicator& communicator, Device& device, Queue& queue,
                              const Partition& partition, const ModelSpec& spec,
                              WeightFormat format, const ParameterSource& source,
                              const OnProgress& on_progress) {
  if (!has_column_scales(format)) return {};
  Buffer memory;
  WeightLayout layout;
  agree(communicator, [&] {
    memory = device.allocate(lay_out_weights(spec, format, partition).bytes, MemoryUse::dense);
    layout = lay_out_weights(spec, format, partition, memory.get());
    pack_weights(queue, spec, source, layout, {}, on_progress);
  });
  const std::unique_ptr<TensorLink> link = link_ranks(communicator, device, queue);
  const InputSizes own =
      measure_inputs({device, queue, communicator, communicator, *link, partition}, spec, format,
                     memory.get(), on_progress);

  // A rank with no rows of a matrix has not seen its input.
  std::vector<ParameterId> own_ids;
  std::vector<float> own_sizes;
  for (const auto& [matrices, target] : layout.column_scales) {
    const auto found = own.find(target.row<float>(0));
    if (found == own.end()) continue;
    own_ids.push_back(matrices.front());
    own_sizes.insert(own_sizes.end(), found->second.begin(), found->second.end());
  }
  const auto ids = all_gather_sequences(communicator, own_ids);
  const auto sizes = all_gather_sequences(communicator, own_sizes);
  MeasuredInputs measured;
  for (size_t rank = 0; rank < ids.size(); ++rank) {
    auto next = sizes[rank].begin();
    for (const ParameterId id : ids[rank]) {
      const auto first = std::exchange(next, next + spec.parameters.at(id).columns);
      measured.try_emplace(id, first, next);
    }
  }
  return measured;
}

void load_quantized(Queue& queue, const FlatBuffer& buffer, WeightLayout matrices,
                    const ModelSpec& spec, const ParameterSource& source,
                    const MeasuredInputs& measured) {
  const Tensor kept = buffer.weights.slice_columns(buffer.kept);
  if (kept.empty()) return;
  std::erase_if(matrices.placements, [&](const PlacedRows& placed) {
    const Matrix& matrix = std::get<MatrixRows>(placed.target).matrix;
    return matrix.data >= kept.data + kept.row_bytes() ||
           matrix.data + matrix.shape.bytes() <= kept.data;
  });
  InputSizes inputs;
  for (const auto& [parameters, target] : matrices.column_scales) {
    const auto found = measured.find(parameters.front());
    if (found != measured.end()) inputs.emplace(target.row<float>(0), found->second);
  }
  // Other layers take turns in that memory, and a matrix's padding must be zeros.
  const bool takes_turns = buffer.sharding == Sharding::parameters;
  if (takes_turns) queue.run(Clear{buffer.weights});
  pack_weights(queue, spec, source, matrices, inputs);
  if (takes_turns) queue.download(kept, buffer.master);
}

}  // namespace shardlm
