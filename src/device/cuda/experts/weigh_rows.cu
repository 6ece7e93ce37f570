// WeighRows and its gradient.
#include "device/cuda/launchers.h"
#include "device/cuda/team.h"

namespace shardlm::gpu {

struct WeighRowsKernel : Elementwise {
  WeighRows job;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, column] = place(job.output.columns);
    if (column >= job.output.columns) return;
    store(job.output, row, column,
          row_of<float>(job.weights, 0)[row] * load(job.input, row, column));
  }
};

// A block for each row.
struct WeighRowsGradientKernel {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 1;

  WeighRowsGradient job;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int row = block_index().x;
    const float weight = row_of<float>(job.weights, 0)[row];
    float sum = 0;
    for (int column = thread_index(); column < job.input.columns; column += block_threads()) {
      const float gradient = load(job.gradient, row, column);
      sum += gradient * load(job.input, row, column);
      store(job.gradient, row, column, gradient * weight);
    }
    sum = Team{block_threads()}.sum(sum, 0);
    if (thread_index() == 0) row_of<float>(job.weight_gradient, 0)[row] = sum;
  }
};

void enqueue(Workspace& workspace, const WeighRows& kernel) {
  if (kernel.output.empty()) return;
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.output.columns),
         WeighRowsKernel{{}, kernel});
}

void enqueue(Workspace& workspace, const WeighRowsGradient& kernel) {
  if (kernel.gradient.empty()) return;
  const int threads = threads_for(kernel.input.columns, 4, WeighRowsGradientKernel::max_threads);
  launch(workspace.stream(), team_grid(kernel.gradient.rows, threads),
         WeighRowsGradientKernel{kernel});
}

}  // namespace shardlm::gpu
