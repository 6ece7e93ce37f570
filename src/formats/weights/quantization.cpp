#include "formats/weights/quantization.h"

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {
namespace {

constexpr std::string_view config_key = "quantization_config";
constexpr int64_t max_block_extent = int64_t{1} << 24;

struct Method {
  std::string_view id;
  std::string_view name;
};

// Any other goes by its id.
constexpr auto methods = std::to_array<Method>({
    {"awq", "AWQ"},
    {"exl2", "ExLlamaV2"},
    {"exl3", "ExLlamaV3"},
    {"gptq", "GPTQ"},
    {"modelopt", "NVIDIA ModelOpt"},
    {"mxfp4", "MXFP4"},
});

[[noreturn]] void refuse_kind(const JsonObject& config, std::string_view key,
                              std::string_view kind) {
  config.fail(key, fmt::format("says that the weights are quantized with {}, which cannot be read. "
                               "Use the model's bf16, f16, f32 or block-scaled FP8 release; "
                               "--weights q4 or q8 quantizes it as it loads",
                               kind));
}

std::string name_of_method(const JsonObject& settings) {
  const auto id = settings.find<std::string>("quant_method");
  if (!id) {
    if (settings.is_set("load_in_4bit") || settings.is_set("load_in_8bit")) return "bitsandbytes";
    return settings.has("quant_algo") ? "NVIDIA ModelOpt" : "a method that it does not name";
  }
  const auto* method = std::ranges::find(methods, *id, &Method::id);
  return method == methods.end() ? printable(*id) : std::string(method->name);
}

}  // namespace

bool has_mxfp4_experts(const JsonObject& config) {
  return config.is_set(config_key) &&
         config.get<JsonObject>(config_key).find<std::string>("quant_method") == "mxfp4";
}

std::optional<ScaleBlock> read_fp8_block(const JsonObject& config) {
  if (config.is_set("quantization")) refuse_kind(config, "quantization", "MLX");
  if (config.is_set("compression_config")) {
    refuse_kind(config, "compression_config", "compressed-tensors");
  }
  if (!config.is_set(config_key)) return std::nullopt;

  const auto settings = config.get<JsonObject>(config_key);
  if (settings.find<std::string>("quant_method") != "fp8") {
    refuse_kind(config, config_key, name_of_method(settings));
  }
  // transformers' own way to say that a matrix is one block. Others leave the key out, and name
  // their scales otherwise.
  if (settings.is_null("weight_block_size")) return ScaleBlock{max_block_extent, max_block_extent};
  if (!settings.has("weight_block_size")) refuse_kind(config, config_key, "per-tensor FP8");
  const auto extents = settings.get<std::vector<int64_t>>("weight_block_size");
  const auto is_allowed = [](int64_t extent) { return 1 <= extent && extent <= max_block_extent; };
  if (extents.size() != 2 || !std::ranges::all_of(extents, is_allowed)) {
    settings.refuse("weight_block_size",
                    fmt::format("must be two sizes from 1 to {}", max_block_extent));
  }
  return ScaleBlock{extents[0], extents[1]};
}

}  // namespace shardlm
