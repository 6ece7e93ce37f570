#include "device/cuda/gpu_queue.h"

#include <algorithm>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/error.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {
namespace {

[[noreturn]] void refuse(std::string_view what) {
  throw InputError("--device cuda: GPUs lack {}; use --device cpu", what);
}

void require_support(const Matrix& matrix) {
  if (is_coded(matrix.shape.format)) return;
  if (std::ranges::find(gpu_formats, matrix.shape.format) == gpu_formats.end()) {
    refuse(fmt::format("the weight format {}", name_of(matrix.shape.format)));
  }
}

void require_support(const Embed& kernel) {
  require_support(kernel.table);
}

void require_support(const Linear& kernel) {
  require_support(kernel.weights);
  if (kernel.input.dtype != DType::f32 && kernel.norm.kind != NormKind::none) {
    refuse("a projection that normalizes a bf16 input");
  }
  if (kernel.output.dtype != DType::f32 && kernel.accumulate) {
    refuse("a projection that adds to a bf16 output");
  }
}

void require_support(const Attention& kernel) {
  if (kernel.cache.shape.head_dim > max_gpu_head_dim) refuse("heads of more than 256");
  if (!kernel.output.empty() && !kernel.stores()) refuse("attention to another layer's keys");
  if (!kernel.output.empty() && kernel.output.dtype != kernel.cache.shape.dtype) {
    refuse(fmt::format("attention from a KV cache of {} to an output of {}",
                       name_of(kernel.cache.shape.dtype), name_of(kernel.output.dtype)));
  }
}

void require_support(const ExpertsUp& kernel) {
  if (kernel.input.dtype != DType::f32 && kernel.norm.kind != NormKind::none) {
    refuse("experts that normalize a bf16 input");
  }
}

void require_support(const TopCandidates& kernel) {
  invariant(kernel.ids.columns <= max_candidates, "at most max_candidates are asked for");
}

// Those that several kernels have, and that only CPUs heed.
template <class AnyKernel>
void require_options(const AnyKernel& kernel) {
  if constexpr (requires { kernel.activation; }) {
    if (kernel.activation == Activation::clamped_silu) refuse("the clamped activation");
    if (kernel.activation == Activation::sigmoid) refuse("the sigmoid activation");
    if (kernel.activation == Activation::root_sigmoid) refuse("the sigmoid of a root");
  }
  if constexpr (requires { kernel.dilation; }) {
    if (kernel.dilation != 1) refuse("a dilated convolution");
  }
  if constexpr (requires { kernel.gate_activation; }) {
    if (kernel.gate_activation != Activation::silu) refuse("DeltaNet with another gate than SiLU");
  }
  if constexpr (requires { kernel.norm; }) {
    if (kernel.norm.plain_width > 0) refuse("a norm with no weight");
  }
  if constexpr (requires { kernel.sinks; }) {
    if (!kernel.sinks.empty()) refuse("attention sinks");
  }
  if constexpr (requires { kernel.sparsity.groups; }) {
    if (!kernel.sparsity.groups.empty()) refuse("sparse attention");
  }
  if constexpr (requires { kernel.biases; }) {
    if (!kernel.biases.empty()) refuse("experts with biases");
  }
  if constexpr (requires { kernel.forward; }) require_options(kernel.forward);
}

// The others run whole.
void require_support(const auto& /*kernel*/) {}

}  // namespace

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
  invariant(!is_coded(shape.format), "a coded format's rows come ready");
  require_support(target);
  const int64_t in_first_half = std::clamp<int64_t>(shape.outputs - first_row, 0, host.rows);
  store_rows(host.slice_rows({0, in_first_half}), target, first_row);
  store_rows(host.slice_rows({in_first_half, host.rows}), target,
             first_row + in_first_half - shape.outputs + (shape.padded_rows() / 2));
}

void GpuQueue::upload_coded_rows(const ReadCodedRows& read, Range rows, const Matrix& target,
                                 int64_t first_row) {
  const MatrixShape& shape = target.shape;
  invariant(is_coded(shape.format) && first_row + rows.size() <= shape.rows(),
            "coded rows fit their matrix");
  const int64_t row_bytes = shape.row_bytes();
  const int64_t piece_rows = std::min(divide_up(4 * mebibyte, row_bytes), rows.size());
  std::vector<std::byte> staging(piece_rows * row_bytes);
  std::byte* scratch = workspace_.scratch(std::ssize(staging));
  for (int64_t done = 0; done < rows.size();) {
    // No piece crosses into the second half of a gated matrix.
    const int64_t half = (first_row + done) / shape.outputs;
    const int64_t row = (first_row + done) % shape.outputs;
    const int64_t count = std::min({piece_rows, rows.size() - done, shape.outputs - row});
    read({rows.begin + done, rows.begin + done + count},
         std::span(staging).first(count * row_bytes));
    const Tensor words = Tensor::dense(scratch, DType::i32, count, row_bytes / 4);
    upload(Tensor::dense(staging.data(), DType::i32, count, words.columns), words);
    has_new_weights_ = true;
    enqueue_coded_rows(workspace_, words, target, (half * shape.padded_rows() / 2) + row);
    done += count;
  }
}

void GpuQueue::store_rows(const Tensor& host, const Matrix& target, int64_t first_row) {
  if (host.empty()) return;
  const bool quantizes = is_quantized(target.shape.format);
  const auto stored = [&](Range rows) {
    return stored_rows(target)
        .slice_rows({first_row + rows.begin, first_row + rows.end})
        .slice_columns({0, host.columns});
  };
  if (!quantizes && host.dtype == element_of(target)) {
    upload(host, stored({0, host.rows}));
    return;
  }
  const int64_t piece_rows = divide_up(16 * mebibyte, host.row_bytes());
  for (int64_t row = 0; row < host.rows; row += piece_rows) {
    const Range rows{row, std::min(row + piece_rows, host.rows)};
    const Tensor piece = Tensor::dense(workspace_.scratch(rows.size() * host.row_bytes()),
                                       host.dtype, rows.size(), host.columns);
    upload(host.slice_rows(rows), piece);
    has_new_weights_ = true;
    if (quantizes) {
      enqueue_quantization(workspace_, piece, target, first_row + row);
    } else {
      enqueue_conversion(workspace_, piece, stored(rows));
    }
  }
}

void GpuQueue::run(const Kernel& kernel) {
  if (std::exchange(has_new_weights_, false)) workspace_.stream().sync();
  std::visit(
      [this](const auto& chosen) {
        if constexpr (requires { enqueue(workspace_, chosen); }) {
          require_options(chosen);
          require_support(chosen);
          enqueue(workspace_, chosen);
        } else {
          refuse(fmt::format("the kernel \"{}\"", chosen.name));
        }
      },
      kernel);
}

void GpuQueue::replay(int64_t key, const std::function<void()>& work) {
  workspace_.replay(key, work);
}

void GpuQueue::sync() {
  transfers_.sync();
}

}  // namespace shardlm::gpu
