// The loss and its gradient, in two passes over the logits.
#include "device/cuda/launchers.h"
#include "device/cuda/packs.h"
#include "device/cuda/team.h"

namespace shardlm::gpu {

// A block for each row.
template <class Narrow>
struct CrossEntropyKernel {
  static constexpr int max_threads = 1024;
  static constexpr int min_resident_blocks = 1;
  static constexpr int width = Narrow::width;
  using Logits = Packing<float, width>;

  CrossEntropy job;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int row = block_index().x;
    const int32_t target = row_of<int32_t>(job.targets, 0)[row];
    const Team team{block_threads()};
    const Softmax own = own_softmax(row);
    const float max = team.max(own.max, 0);
    const float sum = team.sum(own.sum * power(own.max - max), 1);
    if (thread_index() == 0) {
      const float logit = row_of<float>(job.logits, row)[target];
      row_of<float>(job.losses, 0)[row] = (max - logit) + logf(sum);
    }
    if (job.gradient.data == nullptr) return;

    const float inverse_sum = 1.0F / sum;
    // From the end, which the L2 cache may still hold.
    for (int column = columns() - ((thread_index() + 1) * width); column >= 0;
         column -= block_threads() * width) {
      Pack<width> values = Logits::read(job.logits, row, column);
      GPU_UNROLL
      for (int index = 0; index < width; ++index) {
        const float probability = power(values[index] - max) * inverse_sum;
        values[index] = job.scale * (column + index == target ? probability - 1.0F : probability);
      }
      Narrow::write(job.gradient, row, column, values);
    }
  }

 private:
  struct Softmax {
    float max = -infinity;
    float sum = 0;  // of exp(logit - max)
  };

  static GPU_FUNCTION float power(float exponent) { return power_of_two(exponent * log2_e); }

  GPU_FUNCTION int columns() const { return static_cast<int>(job.logits.columns); }

  GPU_FUNCTION Softmax own_softmax(int row) const {
    Softmax own;
    for (int column = thread_index() * width; column < columns();
         column += block_threads() * width) {
      const Pack<width> logits = Logits::read(job.logits, row, column);
      float max = own.max;
      GPU_UNROLL
      for (int index = 0; index < width; ++index) {
        max = fmaxf(max, logits[index]);
      }
      own = {max, own.sum * power(own.max - shift_for(max))};
      GPU_UNROLL
      for (int index = 0; index < width; ++index) {
        own.sum += power(logits[index] - shift_for(max));
      }
    }
    return own;
  }
};

void enqueue(Workspace& workspace, const CrossEntropy& kernel) {
  const Tensor& logits = kernel.logits;
  if (logits.empty()) return;
  const bool is_packed = hold_packs(8, {logits, kernel.gradient});
  with_packing<8>(kernel.gradient.dtype, is_packed, [&]<class Narrow>(Narrow) {
    using Kernel = CrossEntropyKernel<Narrow>;
    launch(workspace.stream(),
           team_grid(logits.rows, threads_for(logits.columns, 32, Kernel::max_threads)),
           Kernel{kernel});
  });
}

}  // namespace shardlm::gpu
