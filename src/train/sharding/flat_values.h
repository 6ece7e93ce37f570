// Moves a flat buffer's elements in from parameters, and out to a checkpoint, by name.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "model/parameters/parameter_source.h"
#include "train/checkpoint/checkpoint.h"
#include "train/sharding/shard_layout.h"

namespace shardlm {

// Fills `target`, of f32 or bf16, with the buffer's kept elements. It takes a few MiB of memory.
void load_kept(Queue& queue, const FlatBuffer& buffer, const ParameterSource& source,
               const Tensor& target);

// Appends this rank's share of `kept_values`, named under `kind`.
void append_own_slices(const FlatBuffer& buffer, std::string_view kind, const Tensor& kept_values,
                       std::vector<StateSlice>& slices);

// What was saved under `kind`. It must not outlive the checkpoint.
std::unique_ptr<ParameterSource> saved_values(const SavedCheckpoint& checkpoint,
                                              std::string_view kind);

}  // namespace shardlm
