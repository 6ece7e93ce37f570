// ConvolveRuns. A task takes a block of the channels through one run, and then stores its history.
#include <cstring>

#include "device/cpu/activation/functions-inl.h"
#include "device/cpu/kernel_context.h"

HWY_BEFORE_NAMESPACE();
namespace shardlm::HWY_NAMESPACE {
namespace {

class RunBlock {
 public:
  RunBlock(const ConvolveRuns& kernel, int64_t run, Range channels)
      : kernel_(kernel),
        shape_(kernel.history.shape),
        run_(*kernel.runs.row<Run>(run)),
        slots_(*kernel.state_runs.row<StateRun>(run)),
        channels_(channels) {}

  void advance() const {
    for (int64_t token = 0; token < run_.tokens; ++token) {
      convolve(token);
    }
    if (slots_.saved != no_slot) remember(slots_.saved, slots_.saved_after, 0);
    remember(slots_.target, run_.tokens - slots_.tentative, slots_.tentative);
  }

 private:
  float* history(int32_t slot, int64_t row) const {
    return reinterpret_cast<float*>(kernel_.history.data + (slot * shape_.slot_bytes())) +
           (row * shape_.channels) + channels_.begin;
  }

  // At one of the run's tokens, or before them. Null stands for zeros.
  const float* input(int64_t token) const {
    if (token >= 0) return kernel_.input.row<float>(run_.first_token + token) + channels_.begin;
    if (slots_.source == no_slot) return nullptr;
    return history(slots_.source, token + slots_.replayed + shape_.reach());
  }

  void convolve(int64_t token) const {
    const float* inputs[max_taps];
    for (int64_t tap = 0; tap < shape_.taps; ++tap) {
      inputs[tap] = input(token - shape_.reach() + (tap * shape_.dilation));
    }
    const Row output(kernel_.output, run_.first_token + token, channels_.begin);
    for (int64_t index = 0; index < channels_.size(); index += lanes) {
      const int64_t left = channels_.size() - index;
      Vector sum = splat(0);
      for (int64_t tap = 0; tap < shape_.taps; ++tap) {
        const Vector value = inputs[tap] == nullptr ? splat(0) : load(inputs[tap] + index, left);
        sum = hn::MulAdd(value, Row(kernel_.filters, tap, channels_.begin).get(index, left), sum);
      }
      output.set(activate(kernel_.activation, sum), index, left);
    }
  }

  // Oldest first, so that a slot may be its own source.
  void remember(int32_t slot, int64_t settled, int64_t tentative) const {
    const auto bytes = static_cast<size_t>(channels_.size()) * sizeof(float);
    for (int64_t row = 0; row < shape_.reach() + tentative; ++row) {
      if (const float* source = input(settled - shape_.reach() + row)) {
        std::memmove(history(slot, row), source, bytes);
      } else {
        std::memset(history(slot, row), 0, bytes);
      }
    }
  }

  const ConvolveRuns& kernel_;
  HistoryShape shape_;
  Run run_;
  StateRun slots_;
  Range channels_;
};

void run_on_cpu(const ConvolveRuns& kernel, KernelContext& context) {
  if (kernel.output.empty()) return;
  constexpr int64_t block_channels = 512;
  const Range channels{0, kernel.input.columns};
  const int64_t runs = kernel.runs.rows;
  context.team().for_each(divide_up(channels.size(), block_channels) * runs, [&](int64_t index) {
    RunBlock(kernel, index % runs, block_of(channels, block_channels, index / runs)).advance();
  });
}

}  // namespace
}  // namespace shardlm::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
