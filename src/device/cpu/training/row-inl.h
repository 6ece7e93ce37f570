// A row of f32 or bf16, whichever its tensor holds. The choice is a branch that is always foreseen.
#if defined(SHARDLM_CPU_TRAINING_ROW_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDLM_CPU_TRAINING_ROW_INL_H
#undef SHARDLM_CPU_TRAINING_ROW_INL_H
#else
#define SHARDLM_CPU_TRAINING_ROW_INL_H
#endif

#include "device/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {

class Row {
 public:
  Row(const Tensor& tensor, int64_t row, int64_t first_column = 0)
      : data_(tensor.row(row) + (first_column * size_of(tensor.dtype))),
        is_f32_(tensor.dtype == DType::f32) {}

  // As with load and store, `count` is how many elements are left from `index` on.
  HWY_INLINE Vector get(int64_t index, int64_t count) const {
    return is_f32_ ? load(as<float>() + index, count) : load(as<Bf16>() + index, count);
  }

  HWY_INLINE void set(Vector value, int64_t index, int64_t count) const {
    if (is_f32_) {
      store(value, as<float>() + index, count);
    } else {
      store(value, as<Bf16>() + index, count);
    }
  }

  // Replaces this row's first `count` elements with those of `source`, or adds those to them.
  void take(Row source, int64_t count, bool accumulate, float scale = 1) const {
    const Row target = *this;
    for (int64_t index = 0; index < count; index += lanes) {
      const int64_t left = count - index;
      const Vector value = hn::Mul(source.get(index, left), splat(scale));
      target.set(accumulate ? hn::Add(target.get(index, left), value) : value, index, left);
    }
  }

 private:
  template <class Element>
  Element* as() const {
    return reinterpret_cast<Element*>(data_);
  }

  std::byte* data_;
  bool is_f32_;
};

}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
