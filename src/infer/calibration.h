// Measures how large each column of each matrix's input is, while the model writes a little text of
// its own. Rounding is then moved away from the large ones, as in AWQ, with no calibration file.
//
// The text, and the order of every sum, depend on the model alone. So do the sizes, as on CPUs a
// matrix's input has the same bits on any cut.
#pragma once

#include "base/progress.h"
#include "comm/tensor_link.h"
#include "model/weights/column_scales.h"
#include "model/weights/resident_weights.h"

namespace shardlm {

// One rank's place in a job.
struct RankPlace {
  Device& device;
  Queue& queue;
  Communicator& job;
  // Both of these are for the ranks of its stage.
  Communicator& stage;
  TensorLink& link;
  const Partition& partition;
};

// What it takes for a while, before the model's own cache and workspace are there.
int64_t calibration_bytes(const ModelSpec& spec, WeightLayout weights);

// Collective, and only for CPUs. `weights` is the block of memory that lay_out_weights describes.
InputSizes measure_inputs(const RankPlace& place, ModelSpec spec, WeightFormat format,
                          std::byte* weights, const OnProgress& on_progress);

}  // namespace shardlm
