#include "device/cuda/gpu_queue.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "base/error.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {

GpuQueue::GpuQueue(std::unique_ptr<Stream> stream, int64_t pinned_bytes)
    : workspace_(std::move(stream)), transfers_(workspace_.stream(), pinned_bytes) {}

void GpuQueue::upload(const Tensor& host, const Tensor& target) {
  transfers_.upload(host, target);
}

void GpuQueue::download(const Tensor& source, const Tensor& host) {
  transfers_.download(source, host);
}

void GpuQueue::upload_rows(const Tensor& host, const Matrix& target, int64_t first_row) {
  const MatrixShape& shape = target.shape;
  invariant(host.columns == shape.columns && first_row + host.rows <= shape.rows(),
            "uploaded rows fit their matrix");
  const int64_t in_first_half = std::clamp<int64_t>(shape.outputs - first_row, 0, host.rows);
  store_rows(host.slice_rows({0, in_first_half}), target, first_row);
  store_rows(host.slice_rows({in_first_half, host.rows}), target,
             first_row + in_first_half - shape.outputs + (shape.padded_rows() / 2));
}

void GpuQueue::store_rows(const Tensor& host, const Matrix& target, int64_t first_row) {
  if (host.empty()) return;
  const bool quantizes = is_quantized(target.shape.format);
  const auto stored = [&](Range rows) {
    return stored_rows(target)
        .slice_rows({first_row + rows.begin, first_row + rows.end})
        .slice_columns({0, host.columns});
  };
  if (!quantizes && host.dtype == activation_dtype(target.shape.format)) {
    upload(host, stored({0, host.rows}));
    return;
  }
  const int64_t piece_rows = divide_up(16 * mebibyte, host.row_bytes());
  for (int64_t row = 0; row < host.rows; row += piece_rows) {
    const Range rows{row, std::min(row + piece_rows, host.rows)};
    const Tensor piece = Tensor::dense(workspace_.scratch(rows.size() * host.row_bytes()),
                                       host.dtype, rows.size(), host.columns);
    upload(host.slice_rows(rows), piece);
    if (quantizes) {
      enqueue_quantization(workspace_, piece, target, first_row + row);
    } else {
      enqueue_conversion(workspace_, piece, stored(rows));
    }
  }
}

void GpuQueue::run(const Embed& kernel) {
  if (kernel.output.empty()) return;
  if (is_quantized(kernel.table.shape.format)) {
    enqueue_quantized(workspace_, kernel);
  } else {
    enqueue(workspace_, kernel);
  }
}

void GpuQueue::run(const SelectRows& kernel) {
  if (!kernel.output.empty()) enqueue(workspace_, kernel);
}

void GpuQueue::run(const Linear& kernel) {
  if (kernel.output.empty()) return;
  if (is_quantized(kernel.weights.shape.format)) {
    enqueue_quantized(workspace_, kernel);
  } else {
    enqueue(workspace_, kernel);
  }
}

void GpuQueue::run(const RopeAngles& kernel) {
  if (!kernel.output.empty()) enqueue(workspace_, kernel);
}

void GpuQueue::run(const Attention& kernel) {
  invariant(kernel.cache.shape.head_dim <= max_head_dim, "a head is at most max_head_dim wide");
  if (!kernel.output.empty()) enqueue(workspace_, kernel);
}

void GpuQueue::run(const TopCandidates& kernel) {
  invariant(kernel.ids.columns <= max_candidates, "at most max_candidates are asked for");
  if (!kernel.ids.empty()) enqueue(workspace_, kernel);
}

void GpuQueue::run(const TrainingKernel& kernel) {
  std::visit([this](const auto& chosen) { enqueue(workspace_, chosen); }, kernel);
}

void GpuQueue::run(const HostKernel& /*kernel*/) {
  invariant(false, "models that need the host's kernels are refused on a GPU");
}

void GpuQueue::replay(int64_t key, const std::function<void()>& work) {
  workspace_.replay(key, work);
}

void GpuQueue::sync() {
  transfers_.sync();
}

}  // namespace shardlm::gpu
