// Activate and its gradient.
#include "device/cuda/activation/functions.h"
#include "device/cuda/launchers.h"
#include "device/cuda/packs.h"

namespace shardlm::gpu {

template <class Narrow, bool gated>
struct ActivatePack {
  static constexpr int width = Narrow::width;

  Activate job;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    Pack<width> values = Narrow::read(job.input, row, column);
    Pack<width> factors{};
    if constexpr (gated) factors = Narrow::read(job.input, row, job.output.columns + column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      values[index] = activate(job.activation, values[index]).value;
      if constexpr (gated) values[index] *= factors[index];
    }
    Narrow::write(job.output, row, column, values);
  }
};

template <class Narrow, bool gated>
struct ActivateGradientPack {
  static constexpr int width = Narrow::width;

  ActivateGradient job;

  GPU_FUNCTION void operator()(int64_t row, int64_t column) const {
    const int64_t second_column = job.output_gradient.columns + column;
    const Pack<width> gradient = Narrow::read(job.output_gradient, row, column);
    // Each half of the input turns into its own gradient.
    Pack<width> first = Narrow::read(job.input, row, column);
    Pack<width> second{};
    if constexpr (gated) second = Narrow::read(job.input, row, second_column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      const Activated activated = activate(job.activation, first[index]);
      first[index] = gradient[index] * activated.slope * (gated ? second[index] : 1.0F);
      second[index] = gradient[index] * activated.value;
    }
    Narrow::write(job.input_gradient, row, column, first);
    if constexpr (gated) Narrow::write(job.input_gradient, row, second_column, second);
  }
};

// `shape` is that of the activation's output.
template <template <class, bool> class Body, class Job>
void enqueue_activation(Workspace& workspace, const Job& job, const Tensor& shape, bool is_packed) {
  with_packing<8>(shape.dtype, is_packed, [&]<class Narrow>(Narrow) {
    if (job.input.columns > shape.columns) {
      for_each_pack(workspace.stream(), shape.rows, shape.columns, Body<Narrow, true>{job});
    } else {
      for_each_pack(workspace.stream(), shape.rows, shape.columns, Body<Narrow, false>{job});
    }
  });
}

void enqueue(Workspace& workspace, const Activate& kernel) {
  enqueue_activation<ActivatePack>(workspace, kernel, kernel.output,
                                   hold_packs(8, {kernel.input, kernel.output}));
}

void enqueue(Workspace& workspace, const ActivateGradient& kernel) {
  enqueue_activation<ActivateGradientPack>(
      workspace, kernel, kernel.output_gradient,
      hold_packs(8, {kernel.input, kernel.output_gradient, kernel.input_gradient}));
}

}  // namespace shardlm::gpu
