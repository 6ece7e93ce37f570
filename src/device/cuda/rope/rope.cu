// RopeAngles and Rotate.
#include "device/cuda/launchers.h"
#include "device/cuda/packs.h"

namespace shardlm::gpu {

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

// Its columns count the pairs of all heads.
template <class Narrow>
struct RotatePack {
  static constexpr int width = Narrow::width;
  using Angles = Packing<float, width>;

  Rotate job;

  GPU_FUNCTION void operator()(int64_t token, int64_t column) const {
    const auto pairs = static_cast<int>(job.rotation.columns / 2);
    const int pair = static_cast<int>(column) % pairs;
    const int64_t first_column = (static_cast<int>(column) / pairs * job.head_dim) + pair;
    const Pack<width> cosines = Angles::read(job.rotation, token, pair);
    const Pack<width> sines = Angles::read(job.rotation, token, pairs + pair);
    Pack<width> first = Narrow::read(job.heads, token, first_column);
    Pack<width> second = Narrow::read(job.heads, token, first_column + pairs);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      const float sine = job.reverse ? -sines[index] : sines[index];
      const float turned = (first[index] * cosines[index]) - (second[index] * sine);
      second[index] = (second[index] * cosines[index]) + (first[index] * sine);
      first[index] = turned;
    }
    Narrow::write(job.heads, token, first_column, first);
    Narrow::write(job.heads, token, first_column + pairs, second);
  }
};

void enqueue(Workspace& workspace, const RopeAngles& kernel) {
  if (kernel.output.empty()) return;
  launch(workspace.stream(), Elementwise::grid(kernel.output.rows, kernel.frequencies.columns),
         RopeAnglesKernel{{}, kernel});
}

void enqueue(Workspace& workspace, const Rotate& kernel) {
  const Tensor& heads = kernel.heads;
  if (heads.empty()) return;
  const int64_t pairs = kernel.rotation.columns / 2;
  const bool is_packed =
      pairs % 4 == 0 && kernel.head_dim % 4 == 0 && hold_packs(4, {heads, kernel.rotation});
  with_packing<4>(heads.dtype, is_packed, [&]<class Narrow>(Narrow) {
    for_each_pack(workspace.stream(), heads.rows, heads.columns / kernel.head_dim * pairs,
                  RotatePack<Narrow>{kernel});
  });
}

}  // namespace shardlm::gpu
