// A WeightStore that loads a rank's rows once and keeps them on the device.
#pragma once

#include "device/device.h"
#include "model/parameters/parameter_source.h"
#include "model/weights/weight_layout.h"

namespace shardlm {

class WeightCache;

class ResidentWeights final : public WeightStore {
 public:
  // Loading takes a few MiB beyond the weights themselves. A cache is only for the host's memory.
  ResidentWeights(Device& device, Queue& queue, const ModelSpec& spec,
                  const ParameterSource& source, WeightFormat format, const Partition& partition,
                  const WeightCache* cache = nullptr);

  std::shared_ptr<const OuterWeights> outer() override { return {layout_, &layout_->outer}; }

  std::shared_ptr<const LayerWeights> layer(int64_t index) override {
    return {layout_, &layout_->layers.at(index - layout_->layer_range.begin)};
  }

  const WeightLayout& layout() const { return *layout_; }

 private:
  Buffer memory_;
  std::shared_ptr<const WeightLayout> layout_;
};

}  // namespace shardlm
