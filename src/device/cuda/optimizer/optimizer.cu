// The optimizers' steps, and SumSquares. Each multiply-add is spelled out, as the compiler might
// fuse them differently for each width, and an element's result would then depend on its shard's
// alignment.
#include "device/cuda/launchers.h"
#include "device/cuda/packs.h"
#include "device/cuda/team.h"

namespace shardlm::gpu {

// Some weights after their decoupled decay, and their gradient as the optimizer takes it.
template <int width>
struct UpdatedWeights {
  using Wide = Packing<float, width>;

  Pack<width> weights;
  Pack<width> gradient;

  GPU_FUNCTION UpdatedWeights(const Update& update, int64_t column)
      : weights(Wide::read(update.weights, 0, column)),
        gradient(Wide::read(update.gradient, 0, column)) {
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      gradient[index] =
          fmaf(update.coupled_decay, weights[index], gradient[index] * update.gradient_scale);
      weights[index] *= fmaf(-update.learning_rate, update.decoupled_decay, 1.0F);
    }
  }

  GPU_FUNCTION void write(const Update& update, int64_t column) const {
    Wide::write(update.weights, 0, column, weights);
    if (update.rounded.data != nullptr) {
      Packing<Bf16, width>::write(update.rounded, 0, column, weights);
    }
  }
};

// A running mean.
struct Moment {
  float kept;
  float taken;

  static Moment of(double beta) { return {static_cast<float>(beta), static_cast<float>(1 - beta)}; }

  GPU_FUNCTION float after(float mean, float value) const {
    return fmaf(kept, mean, taken * value);
  }
};

template <int pack_width>
struct AdamPack {
  static constexpr int width = pack_width;
  using Wide = Packing<float, width>;

  AdamUpdate job;
  Moment first_moment = Moment::of(job.beta1);
  Moment second_moment = Moment::of(job.beta2);
  float step_size = job.update.learning_rate / job.first_correction;
  float root_factor = 1.0F / std::sqrt(job.second_correction);

  GPU_FUNCTION void operator()(int64_t /*row*/, int64_t column) const {
    Pack<width> first = Wide::read(job.first, 0, column);
    Pack<width> second = Wide::read(job.second, 0, column);
    UpdatedWeights<width> own(job.update, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      const float gradient = own.gradient[index];
      first[index] = first_moment.after(first[index], gradient);
      second[index] = second_moment.after(second[index], gradient * gradient);
      const float spread = fmaf(sqrtf(second[index]), root_factor, job.epsilon);
      own.weights[index] = fmaf(-step_size, first[index] / spread, own.weights[index]);
    }
    Wide::write(job.first, 0, column, first);
    Wide::write(job.second, 0, column, second);
    own.write(job.update, column);
  }
};

template <int pack_width>
struct SgdPack {
  static constexpr int width = pack_width;
  using Wide = Packing<float, width>;

  SgdUpdate job;

  GPU_FUNCTION void operator()(int64_t /*row*/, int64_t column) const {
    const bool has_velocity = job.velocity.data != nullptr;
    Pack<width> velocity = has_velocity ? Wide::read(job.velocity, 0, column) : Pack<width>{};
    UpdatedWeights<width> own(job.update, column);
    GPU_UNROLL
    for (int index = 0; index < width; ++index) {
      velocity[index] = fmaf(job.momentum, velocity[index], own.gradient[index]);
      own.weights[index] = fmaf(-job.update.learning_rate, velocity[index], own.weights[index]);
    }
    if (has_velocity) Wide::write(job.velocity, 0, column, velocity);
    own.write(job.update, column);
  }
};

// Each block sums a part, and the last to finish sums the parts.
template <int width>
struct SumSquaresKernel {
  static constexpr int max_threads = 1024;
  static constexpr int min_resident_blocks = 1;
  static constexpr int max_blocks = max_threads;

  SumSquares job;
  int blocks;
  float* parts;
  uint32_t* counter;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    // Only this sum grows with the length, so only it needs f64.
    double own = 0;
    const int64_t first = (int64_t{block_index().x} * max_threads) + thread_index();
    for (int64_t column = first * width; column < job.input.columns;
         column += int64_t{blocks} * max_threads * width) {
      const Pack<width> values = Packing<float, width>::read(job.input, 0, column);
      own += total(product(values, values));
    }
    const Team team{max_threads};
    const float part = team.sum(static_cast<float>(own), 0);
    if (thread_index() == 0) parts[block_index().x] = part;
    if (!is_last_to_arrive(counter, blocks)) return;
    const float whole = team.sum(thread_index() < blocks ? parts[thread_index()] : 0.0F, 1);
    if (thread_index() == 0) *row_of<float>(job.output, 0) = whole;
  }
};

template <template <int> class Body, class Job>
void enqueue_update(Workspace& workspace, const Job& job, std::initializer_list<Tensor> state) {
  const Update& update = job.update;
  if (hold_packs(4, state) && hold_packs(4, {update.weights, update.gradient, update.rounded})) {
    for_each_pack(workspace.stream(), update.weights.rows, update.weights.columns, Body<4>{job});
  } else {
    for_each_pack(workspace.stream(), update.weights.rows, update.weights.columns, Body<1>{job});
  }
}

void enqueue(Workspace& workspace, const AdamUpdate& kernel) {
  enqueue_update<AdamPack>(workspace, kernel, {kernel.first, kernel.second});
}

void enqueue(Workspace& workspace, const SgdUpdate& kernel) {
  enqueue_update<SgdPack>(workspace, kernel, {kernel.velocity});
}

void enqueue(Workspace& workspace, const SumSquares& kernel) {
  Stream& stream = workspace.stream();
  SumSquares job = kernel;
  if (job.input.empty()) job.input = {};
  const auto launch_as = [&]<class Kernel>(Kernel /*type*/) {
    const int most = std::min(2 * stream.traits().multiprocessors, int{Kernel::max_blocks});
    const auto blocks = static_cast<int>(
        std::clamp<int64_t>(divide_up(job.input.columns, 8 * Kernel::max_threads), 1, most));
    auto* parts =
        reinterpret_cast<float*>(workspace.scratch(round_up(blocks * size_of(DType::f32), 256)));
    launch(stream, team_grid(blocks, Kernel::max_threads),
           Kernel{job, blocks, parts, workspace.counters()});
  };
  if (hold_packs(4, {job.input})) {
    launch_as(SumSquaresKernel<4>{});
  } else {
    launch_as(SumSquaresKernel<1>{});
  }
}

}  // namespace shardlm::gpu
