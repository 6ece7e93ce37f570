// A GGUF file's rope, from its keys and its tensors of divisors.
#include <algorithm>

#include "formats/gguf/blocks.h"
#include "formats/gguf/config_reader.h"

namespace shardlm::gguf {
namespace {

// Whoever multiplies it back rounds down.
double part_of(int64_t width, int64_t whole) {
  const double part = static_cast<double>(width) / static_cast<double>(whole);
  return part * static_cast<double>(whole) < static_cast<double>(width) ? part + 1e-9 : part;
}

}  // namespace

Json ConfigReader::read_rope(int64_t head_dim) const {
  // Only the oldest Llama files may leave it out.
  const double theta = architecture_.name == "llama" ? number_or("rope.freq_base", 10000)
                                                     : metadata_.get<double>(own("rope.freq_base"));
  Json rope{{"rope_type", "default"}, {"rope_theta", theta}};
  if (is_hybrid() || architecture_.name == "phi3") {
    rope["partial_rotary_factor"] = part_of(size_or("rope.dimension_count", head_dim), head_dim);
  } else {
    require("rope.dimension_count", static_cast<double>(head_dim));
  }

  const auto type = metadata_.find<std::string>(own("rope.scaling.type")).value_or("linear");
  const double factor = number_or("rope.scaling.factor", number_or("rope.scale_linear", 0));
  if (type == "yarn") {
    add_yarn(rope);
  } else if (type != "linear" && type != "none") {
    metadata_.refuse(own("rope.scaling.type"), "only linear and yarn are supported");
  } else if (type == "linear" && factor != 0 && factor != 1) {
    rope.update({{"rope_type", "linear"}, {"factor", factor}});
  }
  return rope;
}

void ConfigReader::add_yarn(Json& rope) const {
  require("rope.scaling.yarn_ext_factor", 1);
  rope.update({{"rope_type", "yarn"},
               {"factor", metadata_.get<double>(own("rope.scaling.factor"))},
               {"original_max_position_embeddings", original_context()}});
  for (const auto& [key, name] : {std::pair{"beta_fast", "beta_fast"},
                                  {"beta_slow", "beta_slow"},
                                  {"attention_factor", "attn_factor"}}) {
    const auto value = metadata_.find<double>(own(fmt::format("rope.scaling.yarn_{}", name)));
    if (value) rope[key] = *value;
  }
  if (const auto truncates = metadata_.find<bool>(own("rope.scaling.yarn_truncate"))) {
    rope["truncate"] = *truncates;
  }
}

// Empty if the file ends before them. A header alone is enough for a plan, and whoever needs the
// weights finds them missing.
std::vector<float> ConfigReader::read_divisors(std::string_view name, bool are_allowed) const {
  const TensorEntry* tensor = file_.find(name);
  if (tensor == nullptr || tensor->shape.size() != 1 || tensor->shape[0] > 4096 || !are_allowed) {
    throw InputError("{}: {} does not fit the rope that the header describes",
                     file_.path().string(), name);
  }
  if (tensor->bytes.end > tensor->file->size_bytes()) return {};
  std::vector<std::byte> bytes(tensor->bytes.size());
  tensor->file->read(tensor->bytes.begin, bytes);
  std::vector<float> divisors(tensor->shape[0]);
  dequantize(tensor->type, bytes.data(), divisors);
  return divisors;
}

void ConfigReader::add_divisors(std::string_view short_name, std::string_view long_name,
                                Json& rope) const {
  const bool is_unscaled = rope["rope_type"] == "default";
  const std::vector<float> within = read_divisors(short_name, is_unscaled);
  const std::vector<float> past = read_divisors(long_name, is_unscaled);
  if (within.empty() || past.empty()) return;
  rope.update({{"rope_type", "longrope"},
               {"short_factor", within},
               {"long_factor", past},
               {"factor", 1.0},
               {"attention_factor", factor_or_one("rope.scaling.attn_factor")},
               {"original_max_position_embeddings", original_context()}});
}

// A file turns the whole head, and divides the later pairs' frequencies down to nothing.
Json ConfigReader::read_proportional_rope(int64_t head_dim) const {
  Json rope = read_rope(head_dim);
  if (rope["rope_type"] == "yarn") {
    metadata_.refuse(own("rope.scaling.type"), "this family has only linear scaling");
  }
  const std::vector<float> divisors = read_divisors(rope_divisors_name, /*are_allowed=*/true);
  rope["rope_type"] = "proportional";
  if (divisors.empty()) return rope;
  const auto stopped = std::ranges::find_if(divisors, [](float each) { return each != 1; });
  if (std::ssize(divisors) != head_dim / 2 ||
      !std::all_of(stopped, divisors.end(), [](float each) { return each >= stopping_divisor; })) {
    throw InputError(
        "{}: {} must have a 1 for each pair of a head that turns, then {} for the rest",
        file_.path().string(), rope_divisors_name, stopping_divisor);
  }
  rope["partial_rotary_factor"] = part_of(stopped - divisors.begin(), head_dim / 2);
  return rope;
}

}  // namespace shardlm::gguf
