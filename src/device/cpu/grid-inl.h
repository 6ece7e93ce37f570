// Adds vectors of f32 terms to sums on the grid, and reads those back.
#if defined(SHARDLM_CPU_GRID_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_GRID_INL_H
#undef SHARDLM_CPU_GRID_INL_H
#else
#define SHARDLM_CPU_GRID_INL_H
#endif

#include "device/cpu/vectors-inl.h"
#include "device/grid.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

constexpr hn::Repartition<double, Floats> doubles;
constexpr int64_t double_lanes = lanes / 2;

// As with load and store, `count` is how many elements are left. Here it may be below one.
HWY_INLINE auto load_doubles(const double* source, int64_t count) {
  if (count >= double_lanes) return hn::LoadU(doubles, source);
  return hn::LoadN(doubles, source, std::max<int64_t>(count, 0));
}

HWY_INLINE void store_doubles(hn::Vec<decltype(doubles)> values, double* target, int64_t count) {
  if (count >= double_lanes) {
    hn::StoreU(values, doubles, target);
  } else {
    hn::StoreN(values, doubles, target, std::max<int64_t>(count, 0));
  }
}

// Rounds `scale` times the term to the grid, and adds that to the sums or replaces them.
template <bool Adds>
HWY_INLINE void put_term(Vector term, double* sums, int64_t count = lanes, float scale = 1) {
  // Adding zero leaves no negative zero, whose sign would survive some orders and not others.
  const Vector rounded =
      hn::MulAdd(hn::Round(hn::Mul(term, splat(scale / grid_step))), splat(grid_step), splat(0));
  auto lower = hn::PromoteLowerTo(doubles, rounded);
  auto upper = hn::PromoteUpperTo(doubles, rounded);
  if constexpr (Adds) {
    lower = hn::Add(lower, load_doubles(sums, count));
    upper = hn::Add(upper, load_doubles(sums + double_lanes, count - double_lanes));
  }
  store_doubles(lower, sums, count);
  store_doubles(upper, sums + double_lanes, count - double_lanes);
}

inline void add_terms_to(double* sums, Row terms, int64_t count) {
  for (int64_t index = 0; index < count; index += lanes) {
    put_term</*Adds=*/true>(terms.get(index, count - index), sums + index, count - index);
  }
}

inline void take_sums(double* target, const double* source, int64_t count, bool accumulate) {
  for (int64_t index = 0; index < count; index += double_lanes) {
    const int64_t left = count - index;
    const auto sums = load_doubles(source + index, left);
    store_doubles(accumulate ? hn::Add(sums, load_doubles(target + index, left)) : sums,
                  target + index, left);
  }
}

HWY_INLINE Vector load_sums(const double* sums, int64_t count) {
  const hn::Half<Floats> half;
  return hn::Combine(floats,
                     hn::DemoteTo(half, load_doubles(sums + double_lanes, count - double_lanes)),
                     hn::DemoteTo(half, load_doubles(sums, count)));
}

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
