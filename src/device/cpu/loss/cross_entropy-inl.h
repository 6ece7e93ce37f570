// CrossEntropy. Only its first pass over a row reads memory; the other two find it in the cache.
#include <algorithm>
#include <cmath>
#include <limits>

#include "device/cpu/kernel_context.h"
#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

// Sums move to f64 after this many terms, so that a large one does not swallow the small.
constexpr int64_t logit_terms = 512;

// Lanes past the row's end have no probability.
HWY_INLINE Vector load_logits(const float* logits, int64_t left) {
  if (left >= lanes) return load(logits);
  return hn::LoadNOr(splat(-std::numeric_limits<float>::infinity()), floats, logits, left);
}

float largest_of(const float* logits, int64_t count) {
  Vector largest = load_logits(logits, count);
  for (int64_t index = lanes; index < count; index += lanes) {
    largest = hn::Max(largest, load_logits(logits + index, count - index));
  }
  return hn::ReduceMax(floats, largest);
}

// The exponentials leave time to fetch the `next` row.
double sum_of_weights(const float* logits, int64_t count, float largest, const float* next) {
  double total = 0;
  for (int64_t first = 0; first < count; first += logit_terms) {
    Vector sum = splat(0);
    for (int64_t index = first; index < std::min(count, first + logit_terms); index += lanes) {
      __builtin_prefetch(next + index);
      sum = hn::Add(sum,
                    fast_exp(hn::Sub(load_logits(logits + index, count - index), splat(largest))));
    }
    total += hn::ReduceSum(floats, sum);
  }
  return total;
}

void score_row(const CrossEntropy& kernel, int64_t row) {
  const int64_t count = kernel.logits.columns;
  const float* logits = kernel.logits.row<float>(row);
  const float* next = kernel.logits.row<float>(std::min(row + 1, kernel.logits.rows - 1));
  const int64_t target = kernel.targets.row<int32_t>(0)[row];
  const float largest = largest_of(logits, count);
  const double total = sum_of_weights(logits, count, largest, next);
  const double loss = std::log(total) + (double{largest} - logits[target]);
  kernel.losses.row<float>(0)[row] = static_cast<float>(loss);
  if (kernel.gradient.empty()) return;

  const Row gradient(kernel.gradient, row);
  const Vector scale = splat(static_cast<float>(kernel.scale / total));
  for (int64_t index = 0; index < count; index += lanes) {
    const Vector weight =
        fast_exp(hn::Sub(load_logits(logits + index, count - index), splat(largest)));
    gradient.set(hn::Mul(weight, scale), index, count - index);
  }
  gradient.set(splat(static_cast<float>(kernel.scale * std::expm1(-loss))), target, 1);
}

void run_on_cpu(const CrossEntropy& kernel, KernelContext& context) {
  const int64_t step = divide_up(kernel.logits.rows, 4 * context.team().size());
  context.for_each_row(kernel.logits, [&](int64_t row) { score_row(kernel, row); }, step);
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
