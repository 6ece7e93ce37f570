// The optimizers, and the sum of squares that clips their gradient.
#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <span>

#include "device/cpu/grid-inl.h"
#include "device/cpu/kernel_context.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Short enough for f32 to keep the promised error, whatever the terms.
constexpr int64_t block_terms = 32 * lanes;
constexpr int64_t task_terms = int64_t{1} << 16;

double sum_of_squares(const float* values, int64_t count) {
  double total = 0;
  for (int64_t first = 0; first < count; first += block_terms) {
    Vector sum = splat(0);
    for (int64_t index = first; index < std::min(count, first + block_terms); index += lanes) {
      const Vector value = load(values + index, count - index);
      sum = hn::MulAdd(value, value, sum);
    }
    total += hn::ReduceSum(floats, sum);
  }
  return total;
}

void run_on_cpu(const SumSquares& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  const int64_t count = kernel.input.rows * kernel.input.columns;
  const int64_t tasks = divide_up(count, task_terms);
  auto* sums = reinterpret_cast<double*>(context.shared_scratch(tasks * sizeof(double)));
  context.team().for_ranges(count, task_terms, [&](Range terms) {
    sums[terms.begin / task_terms] =
        sum_of_squares(kernel.input.row<float>(0) + terms.begin, terms.size());
  });
  *kernel.output.row<float>(0) = static_cast<float>(std::accumulate(sums, sums + tasks, 0.0));
}

void add_squares(const double* values, int64_t count, ExactSum& total) {
  for (int64_t first = 0; first < count; first += square_block_elements) {
    Vector sum = splat(0);
    for (int64_t index = first; index < std::min(count, first + square_block_elements);
         index += lanes) {
      const Vector value = load_sums(values + index, count - index);
      sum = hn::MulAdd(value, value, sum);
    }
    total.add(hn::ReduceSum(floats, sum));
  }
}

void run_on_cpu(const AddSquares& kernel, KernelContext& context) {
  if (kernel.input.empty()) return;
  const int64_t count = kernel.input.columns;
  ThreadTeam& team = context.team();
  const std::span sums(
      reinterpret_cast<ExactSum*>(context.shared_scratch(team.size() * sizeof(ExactSum))),
      team.size());
  std::ranges::uninitialized_value_construct(sums);
  team.for_each_by_member(divide_up(count, task_terms), [&](int64_t task, int member) {
    const Range terms = block_of({0, count}, task_terms, task);
    add_squares(kernel.input.row<double>(0) + terms.begin, terms.size(), sums[member]);
  });
  for (const ExactSum& sum : sums) {
    *kernel.sum += sum;
  }
}

// A moment that gets no more gradient would decay into the subnormal numbers, which are slow, and
// rounding would keep it there.
HWY_INLINE Vector flushed(Vector moment) {
  return hn::IfThenZeroElse(hn::Lt(hn::Abs(moment), splat(std::numeric_limits<float>::min())),
                            moment);
}

// Subtracts `rate` times `direction(gradient, index, left)` from the weights.
template <class Direction>
HWY_INLINE void descend(const Update& update, Range range, float rate, const Direction& direction) {
  auto* weights = update.weights.row<float>(0);
  const float* gradients = update.gradient.row<float>(0);
  const double* sums =
      update.gradient.dtype == DType::f64 ? update.gradient.row<double>(0) : nullptr;
  Bf16* rounded = update.rounded.empty() ? nullptr : update.rounded.row<Bf16>(0);
  const Vector scale = splat(update.gradient_scale);
  const Vector coupled = splat(update.coupled_decay);
  const Vector kept =
      splat(static_cast<float>(1 - (double{update.learning_rate} * update.decoupled_decay)));
  for (int64_t index = range.begin; index < range.end; index += lanes) {
    const int64_t left = range.end - index;
    Vector weight = load(weights + index, left);
    const Vector unscaled =
        sums == nullptr ? load(gradients + index, left) : load_sums(sums + index, left);
    const Vector gradient = hn::MulAdd(weight, coupled, hn::Mul(unscaled, scale));
    weight = hn::NegMulAdd(direction(gradient, index, left), splat(rate), hn::Mul(weight, kept));
    store(weight, weights + index, left);
    if (rounded != nullptr) store(weight, rounded + index, left);
  }
}

void adam_range(const AdamUpdate& kernel, Range range) {
  auto* firsts = kernel.first.row<float>(0);
  auto* seconds = kernel.second.row<float>(0);
  const Vector first_kept = splat(static_cast<float>(kernel.beta1));
  const Vector first_added = splat(static_cast<float>(1 - kernel.beta1));
  const Vector second_kept = splat(static_cast<float>(kernel.beta2));
  const Vector second_added = splat(static_cast<float>(1 - kernel.beta2));
  const Vector correction =
      splat(static_cast<float>(1 / std::sqrt(double{kernel.second_correction})));
  const Vector epsilon = splat(kernel.epsilon);
  const auto direction = [&](Vector gradient, int64_t index, int64_t left) HWY_ATTR {
    const Vector first =
        flushed(hn::MulAdd(gradient, first_added, hn::Mul(load(firsts + index, left), first_kept)));
    const Vector second = flushed(hn::MulAdd(hn::Mul(gradient, second_added), gradient,
                                             hn::Mul(load(seconds + index, left), second_kept)));
    store(first, firsts + index, left);
    store(second, seconds + index, left);
    return hn::Div(first, hn::MulAdd(hn::Sqrt(second), correction, epsilon));
  };
  descend(kernel.update, range, kernel.update.learning_rate / kernel.first_correction, direction);
}

void run_on_cpu(const AdamUpdate& kernel, KernelContext& context) {
  context.for_each_piece(kernel.update.weights,
                         [&](int64_t /*row*/, Range range) { adam_range(kernel, range); });
}

void sgd_range(const SgdUpdate& kernel, Range range) {
  float* velocities = kernel.velocity.empty() ? nullptr : kernel.velocity.row<float>(0);
  const Vector momentum = splat(kernel.momentum);
  const auto direction = [&](Vector gradient, int64_t index, int64_t left) HWY_ATTR {
    if (velocities == nullptr) return gradient;
    const Vector velocity = flushed(hn::MulAdd(load(velocities + index, left), momentum, gradient));
    store(velocity, velocities + index, left);
    return velocity;
  };
  descend(kernel.update, range, kernel.update.learning_rate, direction);
}

void run_on_cpu(const SgdUpdate& kernel, KernelContext& context) {
  context.for_each_piece(kernel.update.weights,
                         [&](int64_t /*row*/, Range range) { sgd_range(kernel, range); });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
