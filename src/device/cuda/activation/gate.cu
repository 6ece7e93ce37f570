// SigmoidGate and its gradient.
#include "device/cuda/activation/functions.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

struct SigmoidGateKernel : Elementwise {
  SigmoidGate job;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, column] = place(job.output.columns);
    if (column >= job.output.columns) return;
    store(job.output, row, column,
          load(job.values, row, column) * sigmoid(load(job.gate, row, column)));
  }
};

struct SigmoidGateGradientKernel : Elementwise {
  SigmoidGateGradient job;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, column] = place(job.values.columns);
    if (column >= job.values.columns) return;
    const float gate = load(job.gate, row, column);
    const float value = load(job.values, row, column);
    const float passed = load(job.output_gradient, row, column) * sigmoid(gate);
    store(job.value_gradient, row, column, passed);
    store(job.gate_gradient, row, column, passed * value * sigmoid(-gate));
  }
};

void enqueue(Workspace& workspace, const SigmoidGate& kernel) {
  if (kernel.output.empty()) return;
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.output.columns),
         SigmoidGateKernel{{}, kernel});
}

void enqueue(Workspace& workspace, const SigmoidGateGradient& kernel) {
  if (kernel.values.empty()) return;
  launch(workspace.stream(), Elementwise::grid(kernel.values.rows, kernel.values.columns),
         SigmoidGateGradientKernel{{}, kernel});
}

}  // namespace shardlm::gpu
