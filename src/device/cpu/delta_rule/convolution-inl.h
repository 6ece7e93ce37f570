// Convolve and its gradient. A task takes a block of the channels through every sequence.
#include <algorithm>

#include "device/cpu/activation/functions-inl.h"
#include "device/cpu/grid-inl.h"
#include "device/cpu/kernel_context.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

constexpr int64_t filter_channels = 256;

// Tokens of a sequence that are a dilation apart. They meet no others, so they are convolved as if
// they were a sequence.
struct Strand {
  Range rows;
  int64_t dilation = 1;

  Tensor of(const Tensor& tensor, Range channels) const {
    Tensor own = tensor.slice_rows(rows).slice_columns(channels);
    own.rows = divide_up(rows.size(), dilation);
    own.stride *= dilation;
    return own;
  }
};

class FilterBlock {
 public:
  FilterBlock(const Convolve& kernel, Range channels)
      : kernel_(kernel), channels_(channels), taps_(kernel.filters.columns) {
    for (int64_t channel = 0; channel < channels.size(); ++channel) {
      float own[max_taps];
      widen(kernel.filters.dtype, kernel.filters.row(channels.begin + channel),
            {own, static_cast<size_t>(taps_)});
      for (int64_t tap = 0; tap < taps_; ++tap) {
        filters_[tap][channel] = own[tap];
      }
    }
  }

  void convolve(Strand strand) const {
    const Tensor input = strand.of(kernel_.input, channels_);
    const Tensor outputs = strand.of(kernel_.output, channels_);
    for (int64_t token = 0; token < input.rows; ++token) {
      fetch_ahead(input, token);
      const Row output(outputs, token);
      for (int64_t index = 0; index < channels_.size(); index += lanes) {
        output.set(activate(kernel_.activation, sum_at(input, token, index)), index,
                   channels_.size() - index);
      }
    }
  }

  // An input's gradient is whole once the `taps` tokens that read it have passed.
  void differentiate(const ConvolveGradient& kernel, Strand strand, bool accumulate) const {
    HWY_ALIGN float sums[max_taps][filter_channels];
    // By the input's token, modulo the taps.
    HWY_ALIGN float pending[max_taps][filter_channels];
    std::fill_n(sums[0], taps_ * filter_channels, 0.0F);
    std::fill_n(pending[0], taps_ * filter_channels, 0.0F);
    const Tensor input = strand.of(kernel_.input, channels_);
    const Tensor output_gradient = strand.of(kernel.output_gradient, channels_);
    const Tensor input_gradient = strand.of(kernel.input_gradient, channels_);
    for (int64_t token = 0; token < input.rows + taps_ - 1; ++token) {
      if (token < input.rows) spread(output_gradient, input, token, sums, pending);
      const int64_t whole = token - (taps_ - 1);
      if (whole < 0) continue;
      float* gradient = pending[whole % taps_];
      Row(input_gradient, whole)
          .take(Row(Tensor::dense(gradient, DType::f32, 1, filter_channels), 0), channels_.size(),
                false);
      std::fill_n(gradient, filter_channels, 0.0F);
    }
    if (!kernel.filter_gradient.empty()) add_to_filters(kernel.filter_gradient, sums, accumulate);
  }

 private:
  using ByTap = float[max_taps][filter_channels];

  // These short pieces of many rows are too far apart for the processor to foresee.
  static void fetch_ahead(const Tensor& rows, int64_t token) {
    const std::byte* row = rows.row(std::min(token + 8, rows.rows - 1));
    for (int64_t offset = 0; offset < rows.row_bytes(); offset += 64) {
      __builtin_prefetch(row + offset);
    }
  }

  int64_t first_tap(int64_t token) const { return std::max<int64_t>(0, taps_ - 1 - token); }

  HWY_INLINE Vector input_at(const Tensor& input, int64_t token, int64_t tap, int64_t index) const {
    return Row(input, token - (taps_ - 1) + tap).get(index, channels_.size() - index);
  }

  HWY_INLINE Vector sum_at(const Tensor& input, int64_t token, int64_t index) const {
    Vector sum = splat(0);
    for (int64_t tap = first_tap(token); tap < taps_; ++tap) {
      sum = hn::MulAdd(input_at(input, token, tap, index), load(&filters_[tap][index]), sum);
    }
    return sum;
  }

  void spread(const Tensor& output_gradient, const Tensor& input, int64_t token, ByTap& sums,
              ByTap& pending) const {
    fetch_ahead(input, token);
    fetch_ahead(output_gradient, token);
    HWY_ALIGN float gradient[filter_channels];
    for (int64_t index = 0; index < channels_.size(); index += lanes) {
      const Vector slope = slope_of(kernel_.activation, sum_at(input, token, index)).slope;
      store(hn::Mul(Row(output_gradient, token).get(index, channels_.size() - index), slope),
            gradient + index);
    }
    for (int64_t tap = first_tap(token); tap < taps_; ++tap) {
      float* target = pending[(token - (taps_ - 1) + tap) % taps_];
      for (int64_t index = 0; index < channels_.size(); index += lanes) {
        const Vector own = load(gradient + index);
        store(hn::MulAdd(own, input_at(input, token, tap, index), load(&sums[tap][index])),
              &sums[tap][index]);
        store(hn::MulAdd(own, load(&filters_[tap][index]), load(target + index)), target + index);
      }
    }
  }

  void add_to_filters(const Tensor& gradient, const ByTap& sums, bool accumulate) const {
    for (int64_t channel = 0; channel < channels_.size(); ++channel) {
      float own[max_taps];
      for (int64_t tap = 0; tap < taps_; ++tap) {
        own[tap] = sums[tap][channel];
      }
      const Row terms(Tensor::dense(own, DType::f32, 1, taps_), 0);
      const int64_t row = channels_.begin + channel;
      if (gradient.dtype == DType::f64) {
        if (!accumulate) std::fill_n(gradient.row<double>(row), taps_, 0.0);
        add_terms_to(gradient.row<double>(row), terms, taps_);
      } else {
        Row(gradient, row).take(terms, taps_, accumulate);
      }
    }
  }

  const Convolve& kernel_;
  Range channels_;
  int64_t taps_;
  HWY_ALIGN ByTap filters_{};
};

template <class Task>
void for_each_filter_block(const Convolve& kernel, KernelContext& context, const Task& task) {
  if (kernel.input.empty()) return;
  const int32_t* bounds = kernel.bounds.row<int32_t>(0);
  context.team().for_ranges(kernel.input.columns, filter_channels, [&](Range channels) {
    const FilterBlock block(kernel, channels);
    for (int64_t index = 0; index + 1 < kernel.bounds.columns; ++index) {
      const int64_t end = bounds[index + 1];
      for (int64_t first = bounds[index]; first < std::min(end, bounds[index] + kernel.dilation);
           ++first) {
        task(block, Strand{{first, end}, kernel.dilation});
      }
    }
  });
}

void run_on_cpu(const Convolve& kernel, KernelContext& context) {
  for_each_filter_block(kernel, context,
                        [](const FilterBlock& block, Strand strand) { block.convolve(strand); });
}

void run_on_cpu(const ConvolveGradient& kernel, KernelContext& context) {
  for_each_filter_block(kernel.forward, context, [&](const FilterBlock& block, Strand strand) {
    block.differentiate(kernel, strand, kernel.accumulate_filters || strand.rows.begin > 0);
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
