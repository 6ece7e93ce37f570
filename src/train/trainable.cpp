#include "train/trainable.h"

#include "base/error.h"
#include "model/families/family.h"

namespace shardlm {

ModelSpec read_trainable_spec(const std::filesystem::path& folder) {
  ModelSpec spec = read_model_spec(folder);
  const std::string parts = spec.layers_without(&LayerTraits::trains);
  if (parts.empty()) return spec;
  throw InputError(
      "this {} model has {}, which cannot be trained. generate, chat, bench and serve run it on "
      "CPUs; training takes GPT-2, Llama, Mistral, Qwen2, dense Qwen3 and Gemma 3",
      spec.family, parts);
}

}  // namespace shardlm
