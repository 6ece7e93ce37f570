// An adapter's config and tensors, as the current PEFT has them.
#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "formats/json/json_file.h"
#include "model/adapters/lora.h"
#include "model/export/tensor_writer.h"

namespace shardlm {

struct PeftFiles {
  // It has yet to name the base model.
  Json config;
  std::vector<SavedTensor> tensors;
};

// An adapter that was trained on from another keeps that one's config, and the tensors that it did
// not train. A new one has the names of the model that AutoModelForCausalLM loads.
PeftFiles lay_out_peft_files(const ModelSpec& spec, const LoraSettings& lora, bool is_multimodal);

}  // namespace shardlm
