#include "train/trainable.h"

#include <fmt/ranges.h>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "model/families/family.h"

namespace shardlm {

ModelSpec read_trainable_spec(const std::filesystem::path& folder) {
  ModelSpec spec = read_model_spec(folder);
  std::vector<std::string_view> parts;
  if (spec.has_experts()) parts.emplace_back("experts");
  if (spec.is_recurrent()) parts.emplace_back("recurrent layers");
  if (parts.empty()) return spec;
  throw InputError(
      "this {} model has {}, which cannot be trained. generate, chat, bench and serve run it on "
      "CPUs; training takes GPT-2, Llama, Mistral, Qwen2, dense Qwen3 and Gemma 3",
      spec.family, fmt::join(parts, " and "));
}

}  // namespace shardlm
