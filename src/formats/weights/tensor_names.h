// Where a multimodal checkpoint has its text model, and what else it has.
#pragma once

#include <string>
#include <string_view>

#include "formats/weights/safetensors.h"

namespace shardlm {

constexpr std::string_view prediction_head_prefix = "mtp.";
constexpr std::string_view prediction_head_part = "multi-token prediction head";

constexpr bool is_in_prediction_head(std::string_view tensor_name) {
  return tensor_name.starts_with(prediction_head_prefix);
}

// "vision tower" and the like, or "" for a tensor that may be the text model's.
std::string_view skipped_part_of(std::string_view tensor_name);

// Translates a text model's own names, which start with "model." or "lm_head.", to a checkpoint's.
class TextModelNames {
 public:
  // As transformers has them in memory, and PEFT saves them.
  static TextModelNames nested();
  // Goes by the tensors whose names start with `outer`.
  static TextModelNames found_in(const TensorTable& tensors, std::string_view outer = "");

  std::string stored(std::string_view own_name) const;

 private:
  TextModelNames(std::string_view model, std::string_view head) : model_(model), head_(head) {}

  std::string_view model_;
  std::string_view head_;
};

}  // namespace shardlm
