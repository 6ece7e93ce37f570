// The kernels that look rows up, convert them, or fill them with angles.
#pragma once

#include "device/cuda/kernels/common.h"
#include "device/kernels.h"

namespace shardlm::gpu {

struct EmbedKernel : Elementwise {
  Embed embed;
  Tensor table;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [token, column] = place(embed.output.columns);
    if (column >= embed.output.columns) {
      return;
    }
    const int64_t row = row_of<int32_t>(embed.ids, 0)[token] - embed.first_id;
    const float value = 0 <= row && row < table.rows ? load(table, row, column) : 0.0F;
    float& target = row_of<float>(embed.output, token)[column];
    target = embed.accumulate ? target + value : value;
  }
};

struct SelectRowsKernel : Elementwise {
  SelectRows select;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, column] = place(select.output.columns);
    if (column < select.output.columns) {
      const int source = row_of<int32_t>(select.indices, 0)[row];
      row_of<float>(select.output, row)[column] = row_of<float>(select.input, source)[column];
    }
  }
};

struct ConvertKernel : Elementwise {
  Tensor source;
  Tensor target;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const auto [row, column] = place(source.columns);
    if (column < source.columns) {
      store(target, row, column, load(source, row, column));
    }
  }
};

struct RopeAnglesKernel : Elementwise {
  RopeAngles angles;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int64_t pairs = angles.frequencies.columns;
    const auto [token, pair] = place(pairs);
    if (pair >= pairs) {
      return;
    }
    const auto position = static_cast<float>(row_of<int32_t>(angles.positions, 0)[token]);
    const float angle = position * row_of<float>(angles.frequencies, 0)[pair];
    auto* output = row_of<float>(angles.output, token);
    output[pair] = angles.scale * cosf(angle);
    output[pairs + pair] = angles.scale * sinf(angle);
  }
};

}  // namespace shardlm::gpu
