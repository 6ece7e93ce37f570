// A WeightStore that keeps a rank's rows on the device.
#pragma once

#include <memory>
#include <utility>

#include "model/weights/weight_layout.h"

namespace shardlm {

class ResidentWeights final : public WeightStore {
 public:
  // With no `memory`, what the layout points into must outlive it.
  explicit ResidentWeights(WeightLayout layout, Buffer memory = nullptr)
      : memory_(std::move(memory)), layout_(std::make_shared<WeightLayout>(std::move(layout))) {}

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
