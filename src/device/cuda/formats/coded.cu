// Launches the kernels that store and decode rows of GGUF's quantized types.
#include "device/cuda/formats/coded_rows.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {
namespace {

void launch_decoding(Stream& stream, WeightFormat format, const DecodeRows& rows) {
  with_coded_format(
      format, [&](auto coded) { launch(stream, rows.grid(), DecodeRowsKernel<coded()>{rows}); });
}

}  // namespace

void enqueue_coded_rows(Workspace& workspace, const Tensor& words, const Matrix& target,
                        int64_t first_row) {
  launch(workspace.stream(), Elementwise::grid(words.rows, words.columns),
         StoreCodedKernel{{}, words, CodedStrips::of(target), first_row});
}

void enqueue_decoding(Workspace& workspace, const Matrix& source, int64_t first_row,
                      const Tensor& target) {
  launch_decoding(
      workspace.stream(), source.shape.format,
      {CodedStrips::of(source), nullptr, first_row, source.shape.padded_rows(), target});
}

void enqueue_coded(Workspace& workspace, const Embed& embed) {
  const MatrixShape& shape = embed.table.shape;
  const Tensor& output = embed.output;
  const int64_t columns = shape.padded_columns();
  const bool is_direct = !embed.accumulate && output.columns == columns && holds_quads(output);
  Tensor rows = output;
  if (!is_direct) {
    rows = Tensor::dense(nullptr, DType::f32, output.rows, columns);
    rows.data = workspace.scratch(rows.rows * rows.row_bytes());
  }
  launch_decoding(workspace.stream(), shape.format,
                  {CodedStrips::of(embed.table), embed.ids.row<int32_t>(0), -embed.first_id,
                   shape.outputs, rows});
  if (is_direct) return;
  enqueue(workspace, Convert{.input = rows.slice_columns({0, output.columns}),
                             .accumulate = embed.accumulate,
                             .output = output});
}

}  // namespace shardlm::gpu
