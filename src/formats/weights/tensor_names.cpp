#include "formats/weights/tensor_names.h"

#include <algorithm>
#include <array>

namespace shardlm {
namespace {

constexpr std::string_view own_model = "model.";
constexpr std::string_view own_head = "lm_head.";

struct SkippedPart {
  std::string_view prefix;
  std::string_view name;
};

constexpr auto skipped_parts = std::to_array<SkippedPart>({
    {prediction_head_prefix, prediction_head_part},
    {"audio_tower.", "audio tower"},
    {"embed_audio.", "audio projector"},
    {"embed_vision.", "vision projector"},
    {"multi_modal_projector.", "vision projector"},
    {"vision_embedder.", "vision tower"},
    {"vision_tower.", "vision tower"},
    {"visual.", "vision tower"},
});

}  // namespace

std::string_view skipped_part_of(std::string_view tensor_name) {
  if (tensor_name.starts_with(own_model)) tensor_name.remove_prefix(own_model.size());
  for (const SkippedPart& part : skipped_parts) {
    if (tensor_name.starts_with(part.prefix)) return part.name;
  }
  return "";
}

TextModelNames TextModelNames::nested() {
  return {"model.language_model.", own_head};
}

TextModelNames TextModelNames::found_in(const TensorTable& tensors, std::string_view outer) {
  // The second is how Gemma 3 was published, and the third is a base model's.
  for (const TextModelNames& names :
       {nested(), TextModelNames("language_model.model.", "language_model.lm_head."),
        TextModelNames("language_model.", own_head)}) {
    const std::string prefix = std::string(outer).append(names.model_);
    const auto next = tensors.lower_bound(prefix);
    if (next != tensors.end() && next->first.starts_with(prefix)) return names;
  }
  return {own_model, own_head};
}

std::string TextModelNames::stored(std::string_view own_name) const {
  std::string name(own_name);
  if (name.starts_with(own_model)) return name.replace(0, own_model.size(), model_);
  if (name.starts_with(own_head)) return name.replace(0, own_head.size(), head_);
  return name;
}

}  // namespace shardlm
