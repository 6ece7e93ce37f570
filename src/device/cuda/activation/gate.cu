// SigmoidGate.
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

void enqueue(Workspace& workspace, const SigmoidGate& kernel) {
  if (kernel.output.empty()) return;
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.output.columns),
         SigmoidGateKernel{{}, kernel});
}

}  // namespace shardlm::gpu
