// Launches the kernels that work row by row.
#include "device/cuda/kernels/candidates.h"
#include "device/cuda/kernels/rows.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

void enqueue(Workspace& workspace, const Embed& kernel) {
  const Tensor table = stored_rows(kernel.table).slice_rows({0, kernel.table.shape.outputs});
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.output.columns),
         EmbedKernel{{}, kernel, table});
}

void enqueue(Workspace& workspace, const SelectRows& kernel) {
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.output.columns),
         SelectRowsKernel{{}, kernel});
}

void enqueue(Workspace& workspace, const RopeAngles& kernel) {
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.frequencies.columns),
         RopeAnglesKernel{{}, kernel});
}

void enqueue(Workspace& workspace, const TopCandidates& kernel) {
  const int64_t rows = kernel.logits.rows;
  const auto parts = static_cast<int>(std::min<int64_t>(
      divide_up(kernel.logits.columns, 4 * ShortlistKernel::max_threads), warp_lanes));
  auto* lists = reinterpret_cast<Shortlist*>(workspace.scratch(rows * parts * sizeof(Shortlist)));
  launch(workspace.stream(),
         {.x = rows,
          .y = parts,
          .threads = ShortlistKernel::max_threads,
          .shared_bytes = ShortlistKernel::shared_bytes},
         ShortlistKernel{kernel, parts, lists});
  const FinalistsKernel finalists{kernel, parts, lists};
  launch(workspace.stream(),
         {.x = rows,
          .threads = FinalistsKernel::max_threads,
          .shared_bytes = finalists.shared_bytes()},
         finalists);
}

void enqueue_conversion(Workspace& workspace, const Tensor& source, const Tensor& target) {
  launch(workspace.stream(), Elementwise::grid(source.rows, source.columns),
         ConvertKernel{{}, source, target});
}

}  // namespace shardlm::gpu
