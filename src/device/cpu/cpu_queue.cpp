#include "device/cpu/cpu_queue.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "device/cpu/attention_tasks.h"
#include "device/cpu/fault_in.h"
#include "device/cpu/host_kernels.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/lookahead.h"
#include "device/cpu/operand_rows.h"
#include "device/cpu/quantized/kernels.h"
#include "device/cpu/strips.h"
#include "device/cpu/training/kernels.h"

namespace shardlm {
namespace {

void copy(const Tensor& source, const Tensor& target) {
  invariant(source.rows == target.rows && source.row_bytes() == target.row_bytes(),
            "a copy's two sides are alike");
  if (source.empty()) return;
  for (int64_t row = 0; row < source.rows; ++row) {
    std::memcpy(target.row(row), source.row(row), source.row_bytes());
  }
}

class CpuQueue final : public Queue {
 public:
  CpuQueue(Device& device, const CpuSettings& settings, Isa isa, const SimdKernels& simd)
      : context_(device, settings, isa), team_(context_.team()), simd_(simd) {}

  void upload(const Tensor& host, const Tensor& target) override { copy(host, target); }
  void download(const Tensor& source, const Tensor& host) override { copy(source, host); }

  void upload_rows(const Tensor& host, const Matrix& target, int64_t first_row) override {
    invariant(host.columns == target.shape.columns && first_row + host.rows <= target.shape.rows(),
              "uploaded rows fit their matrix");
    if (first_row == 0) fault_in(team_, {target.data, static_cast<size_t>(target.shape.bytes())});
    team_.for_ranges(host.rows, 4 * strip_rows, [&](Range rows) {
      if (is_quantized(target.shape.format)) {
        quantize_rows(context_.isa(), host.slice_rows(rows), target, first_row + rows.begin);
      } else {
        pack_rows(host.slice_rows(rows), target, first_row + rows.begin);
      }
    });
  }

  void run(const Embed& kernel) override {
    for_each_row(kernel.output, [&](int64_t token) {
      auto* target = kernel.output.row<float>(token);
      if (!kernel.accumulate) std::fill_n(target, kernel.output.columns, 0.0F);
      const int64_t row = kernel.ids.row<int32_t>(0)[token] - kernel.first_id;
      const MatrixShape& shape = kernel.table.shape;
      if (!Range{0, shape.outputs}.contains(row)) return;
      if (is_quantized(shape.format)) {
        add_quantized_row(context_.isa(), kernel.table, row, target);
      } else {
        add_row(kernel.table, row, target);
      }
    });
  }

  void run(const SelectRows& kernel) override {
    for_each_row(kernel.output, [&](int64_t row) {
      std::memcpy(kernel.output.row(row), kernel.input.row(kernel.indices.row<int32_t>(0)[row]),
                  kernel.output.row_bytes());
    });
  }

  void run(const Linear& kernel) override {
    if (kernel.output.empty()) return;
    const MatrixShape& shape = kernel.weights.shape;
    const int64_t tokens = kernel.output.rows;
    invariant(kernel.input.rows == tokens && kernel.input.columns == shape.columns &&
                  kernel.output.columns == shape.outputs,
              "a projection's input and output fit its matrix");

    const Isa isa = context_.isa();
    const OperandRows operands(
        isa, shape, tokens,
        context_.shared_scratch(tokens * OperandRows::bytes_per_token(isa, shape)));
    team_.for_ranges(tokens, OperandRows::tokens_per_fill(shape),
                     [&](Range range) { operands.fill(kernel, range); });
    for_each_piece(kernel, [&](const LinearPiece& piece) { operands.multiply(kernel, piece); });
  }

  void run(const RopeAngles& kernel) override {
    const int64_t pairs = kernel.frequencies.columns;
    for_each_row(kernel.output, [&](int64_t token) {
      const auto position = static_cast<float>(kernel.positions.row<int32_t>(0)[token]);
      auto* target = kernel.output.row<float>(token);
      for (int64_t pair = 0; pair < pairs; ++pair) {
        const float angle = position * kernel.frequencies.row<float>(0)[pair];
        // In f64, so that hosts with unlike C libraries round to the same f32.
        target[pair] = static_cast<float>(kernel.scale * std::cos(double{angle}));
        target[pairs + pair] = static_cast<float>(kernel.scale * std::sin(double{angle}));
      }
    });
  }

  void run(const Attention& kernel) override { attention_.run(kernel); }

  void run(const TopCandidates& kernel) override {
    team_.for_each(kernel.logits.rows, [&](int64_t row) { simd_.top_candidates(kernel, row); });
  }

  void run(const TrainingKernel& kernel) override {
    std::visit([&](const auto& chosen) { run_on_cpu(chosen, context_); }, kernel);
  }

  void run(const HostKernel& kernel) override {
    std::visit([&](const auto& chosen) { run_on_cpu(chosen, context_); }, kernel);
  }

  void sync() override {}

 private:
  template <class Task>
  void for_each_row(const Tensor& tensor, const Task& task) {
    context_.for_each_row(tensor, task, tokens_per_task);
  }

  // Each thread has a share of the outputs, in pieces so small that another can take over its last.
  template <class Task>
  void for_each_piece(const Linear& kernel, const Task& task) {
    const MatrixShape& shape = kernel.weights.shape;
    const int64_t tokens = kernel.output.rows;
    const int64_t token_parts = divide_up(tokens, max_linear_tokens);
    const int64_t shares = team_.size() / std::gcd(team_.size(), token_parts);
    const int64_t share_outputs = round_up(divide_up(shape.outputs, shares), strip_rows);
    const int64_t piece_outputs = panel_rows * divide_up(share_outputs, 64 * panel_rows);
    const int64_t pieces = divide_up(share_outputs, piece_outputs);
    team_.for_each(token_parts * shares * pieces, [&](int64_t index) {
      const Range share = part_of(shape.outputs, strip_rows, shares, index / pieces % shares);
      task({part_of(tokens, linear_token_granule, token_parts, index / pieces / shares),
            block_of(share, piece_outputs, index % pieces), share.end});
    });
  }

  KernelContext context_;
  ThreadTeam& team_;
  const SimdKernels& simd_;
  AttentionTasks attention_{context_, simd_};
};

}  // namespace

std::unique_ptr<Queue> create_cpu_queue(Device& device, const CpuSettings& settings, Isa isa,
                                        const SimdKernels& simd) {
  return std::make_unique<CpuQueue>(device, settings, isa, simd);
}

}  // namespace shardlm
