// Linear, for any format: it makes the operands, and deals pieces of the product to the threads.
#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "device/cpu/kernels.h"
#include "device/cpu/matmul/lookahead.h"
#include "device/quantization.h"

namespace shardlm {

void run_on_cpu(const Linear& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  const MatrixShape& shape = kernel.weights.shape;
  const int64_t tokens = kernel.output.rows;
  const int64_t columns =
      kernel.has_rounded_input() ? block_count(shape) * rounded_block_words : shape.columns;
  invariant(kernel.input.rows == tokens && kernel.input.columns == columns &&
                kernel.output.columns == shape.outputs,
            "a projection's input and output fit its matrix");

  ThreadTeam& team = context.team();
  const FormatKernels format = context.format_of(kernel.weights);
  const Operands operands{context.shared_scratch(tokens * format.operand_bytes(shape)), tokens};
  team.for_ranges(tokens, std::min(format.tokens_per_task, divide_up(tokens, team.size())),
                  [&](Range range) { format.make_operands(kernel, range, operands); });

  // Each thread has a share of the outputs, in pieces so small that another can take over its last.
  const int64_t token_parts = divide_up(tokens, max_linear_tokens);
  const int64_t shares = team.size() / std::gcd(team.size(), token_parts);
  const int64_t share_outputs = round_up(divide_up(shape.outputs, shares), strip_rows);
  const int64_t piece_outputs = panel_rows * divide_up(share_outputs, 64 * panel_rows);
  const int64_t pieces = divide_up(share_outputs, piece_outputs);
  team.for_each(token_parts * shares * pieces, [&](int64_t index) {
    const Range share = part_of(shape.outputs, strip_rows, shares, index / pieces % shares);
    format.multiply(kernel, operands,
                    {part_of(tokens, linear_token_granule, token_parts, index / pieces / shares),
                     block_of(share, piece_outputs, index % pieces), share.end});
  });
}

}  // namespace shardlm
