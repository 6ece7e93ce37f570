// An angle is a frequency times a position, so a frequency's last bit shows in a long context. The
// arithmetic here therefore rounds to f32 where PyTorch does, which divides a number by a tensor by
// multiplying it with the reciprocal.
#include "model/families/rope.h"

#include <fmt/format.h>
#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <vector>

#include "model/families/builder.h"

namespace shardlm {
namespace {

constexpr double full_turn = 2 * std::numbers::pi;
constexpr Limits<double> theta_limits{2, 1e15};
constexpr Limits<double> factor_limits{1e-6, 1e9};
constexpr Limits<double> length_limits{1, position_limits.most};

constexpr float f32(double value) {
  return static_cast<float>(value);
}

// For each pair of a head, the positions that it takes to turn by one radian.
std::vector<float> periods(double theta, int64_t head_dim) {
  std::vector<float> values;
  for (int64_t element = 0; element < head_dim; element += 2) {
    const float exponent = static_cast<float>(element) / static_cast<float>(head_dim);
    values.push_back(f32(std::pow(double{f32(theta)}, double{exponent})));
  }
  return values;
}

RopeSpec linear_rope(double theta, int64_t head_dim, double factor) {
  RopeSpec rope{.theta = theta, .factor = factor};
  for (const float period : periods(theta, head_dim)) {
    rope.frequencies.push_back(1 / period / f32(factor));
  }
  return rope;
}

// Slows the long waves by `factor`, keeps the short ones, and blends those between.
RopeSpec llama3_rope(const JsonObject& scaling, double theta, int64_t head_dim,
                     double original_context) {
  const float factor = f32(scaling.get("factor", factor_limits));
  const double low = scaling.get("low_freq_factor", factor_limits);
  const double high = scaling.get("high_freq_factor", factor_limits);
  if (high < low) scaling.refuse("high_freq_factor", "must not be less than low_freq_factor");

  RopeSpec rope = linear_rope(theta, head_dim, 1);
  for (float& frequency : rope.frequencies) {
    const float wavelength = 1 / frequency * f32(full_turn);
    if (wavelength > f32(original_context / low)) {
      frequency /= factor;
    } else if (wavelength >= f32(original_context / high) && high > low) {
      const float turns = 1 / wavelength * f32(original_context);
      const float kept = (turns - f32(low)) / f32(high - low);
      frequency = ((1 - kept) * frequency / factor) + (kept * frequency);
    }
  }
  return rope;
}

// For these keys transformers takes 0 as absent.
double nonzero_or(const JsonObject& scaling, std::string_view key, double fallback) {
  return scaling.is_set(key) ? scaling.get(key, factor_limits) : fallback;
}

double yarn_scale(const JsonObject& scaling, double factor) {
  if (scaling.has("attention_factor")) return scaling.get("attention_factor", factor_limits);
  const auto magnitude = [&](double weight) {
    return factor <= 1 ? 1 : (0.1 * weight * std::log(factor)) + 1;
  };
  const double over = nonzero_or(scaling, "mscale", 0);
  const double under = nonzero_or(scaling, "mscale_all_dim", 0);
  return over != 0 && under != 0 ? magnitude(over) / magnitude(under) : magnitude(1);
}

// Keeps the pairs that turn more than beta_fast times in the original context, slows those that
// turn less than beta_slow times, and blends those between.
RopeSpec yarn_rope(const JsonObject& scaling, double theta, int64_t head_dim,
                   double original_context, double factor) {
  const auto width = static_cast<double>(head_dim);
  const auto pair_that_turns = [&](double turns) {
    return width * std::log(original_context / (turns * full_turn)) / (2 * std::log(theta));
  };
  double first = pair_that_turns(nonzero_or(scaling, "beta_fast", 32));
  double last = pair_that_turns(nonzero_or(scaling, "beta_slow", 1));
  const bool truncates = scaling.find<bool>("truncate").value_or(!scaling.is_null("truncate"));
  if (truncates) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, width - 1);
  if (first == last) last += 0.001;

  RopeSpec rope{.scale = f32(yarn_scale(scaling, factor)),
                .theta = theta,
                .factor = factor,
                .yarn_context = static_cast<int64_t>(original_context),
                .yarn_truncates = truncates};
  for (const float period : periods(theta, head_dim)) {
    const auto pair = static_cast<float>(rope.frequencies.size());
    const float kept = 1 - std::clamp((pair - f32(first)) / f32(last - first), 0.0F, 1.0F);
    const float slowed = 1 / (f32(factor) * period);
    rope.frequencies.push_back((slowed * (1 - kept)) + (1 / period * kept));
  }
  return rope;
}

RopeSpec divided_rope(const JsonObject& scaling, std::string_view key, double theta,
                      int64_t head_dim, double scale) {
  const auto factors = scaling.get<std::vector<double>>(key);
  const auto is_usable = [](double factor) {
    return factor >= factor_limits.least && factor <= factor_limits.most;
  };
  if (std::ssize(factors) != head_dim / 2 || !std::ranges::all_of(factors, is_usable)) {
    scaling.refuse(key, "longrope needs a positive number for each pair of a head");
  }
  RopeSpec rope{.scale = f32(scale), .theta = theta};
  for (const float period : periods(theta, head_dim)) {
    rope.frequencies.push_back(1 / (f32(factors[rope.frequencies.size()]) * period));
  }
  return rope;
}

// One list of factors divides the frequencies within the original context, and another past it.
ConfiguredRope long_rope(const JsonObject& scaling, double theta, int64_t head_dim,
                         double original_context, int64_t max_positions) {
  for (const std::string_view key : {"short_mscale", "long_mscale"}) {
    if (scaling.has(key)) scaling.refuse(key, "that is not implemented");
  }
  const double stretch = scaling.find("factor", factor_limits)
                             .value_or(static_cast<double>(max_positions) / original_context);
  const double implied =
      stretch <= 1 ? 1
                   : std::sqrt(1 + (std::log(stretch) / std::log(std::max(original_context, 2.0))));
  const double scale = scaling.find("attention_factor", factor_limits).value_or(implied);
  const RopeSpec within = divided_rope(scaling, "short_factor", theta, head_dim, scale);
  const RopeSpec past = divided_rope(scaling, "long_factor", theta, head_dim, scale);
  const auto original = static_cast<int64_t>(original_context);
  if (within.frequencies == past.frequencies || original >= max_positions) {
    return {{within, max_positions}};
  }
  return {{within, original}, ScaledRope{past, max_positions}};
}

void refuse_partial_rotation(const JsonObject& object) {
  if (object.find<double>("partial_rotary_factor").value_or(1) != 1) {
    object.refuse("partial_rotary_factor", "this family rotates the whole of each head");
  }
}

// Given both, transformers drops rope_parameters, and with it a theta that the model needs.
void refuse_lost_theta(const JsonObject& config, double theta) {
  if (!config.is_set("rope_scaling") || !config.is_set("rope_parameters")) return;
  const auto dropped = config.get<JsonObject>("rope_parameters").find<double>("rope_theta");
  if (dropped.value_or(theta) != theta) {
    config.fail("rope_scaling",
                "and rope_parameters disagree on rope_theta; move the scaling into "
                "rope_parameters");
  }
}

ConfiguredRope read_scaled(const JsonObject& config, const JsonObject& scaling, double theta,
                           int64_t head_dim, int64_t max_positions,
                           std::optional<int64_t> phi_context = {}) {
  const std::string_view type_key =
      scaling.has("type") && !scaling.has("rope_type") ? "type" : "rope_type";
  if (!scaling.has(type_key) && scaling.has("factor")) scaling.fail(type_key, "is missing");
  const std::string type = scaling.find<std::string>(type_key).value_or("default");
  if (type == "default") return {{linear_rope(theta, head_dim, 1), max_positions}};
  if (type == "linear") {
    return {{linear_rope(theta, head_dim, scaling.get("factor", factor_limits)), max_positions}};
  }

  constexpr std::string_view original_key = "original_max_position_embeddings";
  const auto longest = static_cast<double>(max_positions);
  const double original = (config.has(original_key) || phi_context ? config : scaling)
                              .find(original_key, length_limits)
                              .value_or(static_cast<double>(phi_context.value_or(max_positions)));
  if (type == "longrope" || (phi_context && (type == "su" || type == "yarn"))) {
    return long_rope(scaling, theta, head_dim, original, max_positions);
  }
  if (type == "llama3") return {{llama3_rope(scaling, theta, head_dim, original), max_positions}};
  if (type == "yarn") {
    const double factor =
        scaling.is_null("factor") ? longest / original : scaling.get("factor", factor_limits);
    const double context = std::clamp(original * factor, longest, length_limits.most);
    return {{yarn_rope(scaling, theta, head_dim, original, factor), static_cast<int64_t>(context)}};
  }
  scaling.refuse(type_key,
                 "the supported rope types are default, linear, llama3, longrope and yarn");
}

std::optional<JsonObject> find_scaling(const JsonObject& config) {
  return config.find<JsonObject>(config.is_set("rope_scaling") ? "rope_scaling"
                                                               : "rope_parameters");
}

ConfiguredRope read_of_width(const JsonObject& config, int64_t width, int64_t max_positions,
                             RopeDefaults defaults) {
  const double outer_theta = config.find("rope_theta", theta_limits).value_or(defaults.theta);
  const auto scaling = find_scaling(config);
  if (!scaling) return {{linear_rope(outer_theta, width, 1), max_positions}};

  for (const std::string_view layer_type : {"full_attention", "sliding_attention"}) {
    if (scaling->has(layer_type)) {
      scaling->fail(layer_type, "is set, but this family has one rope for all layers");
    }
  }
  const double theta = scaling->find("rope_theta", theta_limits).value_or(outer_theta);
  refuse_lost_theta(config, theta);
  return read_scaled(config, *scaling, theta, width, max_positions, defaults.phi_context);
}

void require_whole_pairs(const JsonObject& config, int64_t head_dim) {
  if (head_dim % 2 != 0) {
    config.fail("head_dim", fmt::format("is {}, but rotary embeddings need it even", head_dim));
  }
  refuse_partial_rotation(config);
}

void require_layer_types(const JsonObject& parameters) {
  for (const std::string_view key : {"rope_type", "type", "rope_theta", "factor"}) {
    if (parameters.has(key)) parameters.fail(key, "belongs in full_attention or sliding_attention");
  }
}

// A rope by layer type, to which each object that describes it makes its changes in turn.
struct LayerRope {
  double theta = 0;
  double factor = 1;

  void take(const std::optional<JsonObject>& object) {
    if (!object) return;
    refuse_partial_rotation(*object);
    theta = object->find("rope_theta", theta_limits).value_or(theta);
    // Here transformers may overlook the older key `type`, and with it the scaling.
    if (!object->has("rope_type") && (object->has("type") || object->has("factor"))) {
      object->fail("rope_type", "is missing");
    }
    const std::optional<std::string> type = object->find<std::string>("rope_type");
    if (type == "linear") {
      factor = object->get("factor", factor_limits);
    } else if (type == "default") {
      factor = 1;
    } else if (type) {
      object->refuse("rope_type", "this family's supported rope types are default and linear");
    }
  }
};

}  // namespace

ConfiguredRope read_rope(const JsonObject& config, int64_t head_dim, int64_t max_positions,
                         RopeDefaults defaults) {
  require_whole_pairs(config, head_dim);
  if (const auto scaling = find_scaling(config)) refuse_partial_rotation(*scaling);
  return read_of_width(config, head_dim, max_positions, defaults);
}

ConfiguredRope read_rope_or(const JsonObject& defaults, const JsonObject& config, int64_t head_dim,
                            int64_t max_positions) {
  const auto default_theta = defaults.get<double>("rope_theta");
  if (find_scaling(config)) return read_rope(config, head_dim, max_positions, {default_theta});
  require_whole_pairs(config, head_dim);
  const double theta = config.find("rope_theta", theta_limits).value_or(default_theta);
  return read_scaled(config, defaults, theta, head_dim, max_positions);
}

ConfiguredRope read_partial_rope(const JsonObject& config, int64_t head_dim, int64_t max_positions,
                                 double default_part, RopeDefaults defaults) {
  constexpr std::string_view key = "partial_rotary_factor";
  const auto scaling = find_scaling(config);
  const JsonObject& holder = scaling && scaling->has(key) ? *scaling : config;
  const double part = holder.find<double>(key, {0, 1}).value_or(default_part);
  const auto width = static_cast<int64_t>(static_cast<double>(head_dim) * part);
  if (width == 0 || width % 2 != 0) {
    holder.fail(key, fmt::format("turns {} of a head's {} elements, but rotary embeddings need "
                                 "pairs of them",
                                 width, head_dim));
  }
  return read_of_width(config, width, max_positions, defaults);
}

std::vector<ConfiguredRope> read_global_and_local_ropes(const JsonObject& config, int64_t head_dim,
                                                        int64_t max_positions) {
  require_whole_pairs(config, head_dim);
  LayerRope global{config.find("rope_theta", theta_limits).value_or(1e6)};
  LayerRope local{config.find("rope_local_base_freq", theta_limits).value_or(1e4)};
  if (const auto by_type = config.find<JsonObject>("rope_parameters")) {
    require_layer_types(*by_type);
    global.take(by_type->find<JsonObject>("full_attention"));
    local.take(by_type->find<JsonObject>("sliding_attention"));
  }
  const auto scaling = config.find<JsonObject>("rope_scaling");
  if (scaling && (scaling->has("full_attention") || scaling->has("sliding_attention"))) {
    config.fail("rope_scaling", "is by layer type; name it rope_parameters");
  }
  global.take(scaling);
  return {{{linear_rope(global.theta, head_dim, global.factor), max_positions}},
          {{linear_rope(local.theta, head_dim, local.factor), max_positions}}};
}

std::vector<ConfiguredRope> read_ropes_by_layer_type(const JsonObject& config, int64_t head_dim,
                                                     int64_t max_positions, double default_theta) {
  require_whole_pairs(config, head_dim);
  std::optional<JsonObject> global = config.find<JsonObject>("rope_scaling");
  std::optional<JsonObject> local;
  if (const auto by_type = config.find<JsonObject>("rope_parameters")) {
    require_layer_types(*by_type);
    if (global) config.fail("rope_scaling", "belongs in rope_parameters.full_attention");
    global = by_type->find<JsonObject>("full_attention");
    local = by_type->find<JsonObject>("sliding_attention");
  } else if (global && !global->has("rope_type")) {
    // transformers would overlook the scaling.
    global->fail("rope_type", "is missing");
  }
  const double outer_theta = config.find("rope_theta", theta_limits).value_or(default_theta);
  if (outer_theta != default_theta && !(local && local->has("rope_theta"))) {
    config.refuse("rope_theta",
                  "versions of transformers differ on whether local layers use it; give each "
                  "layer type its own in rope_parameters");
  }
  const auto read = [&](const std::optional<JsonObject>& scaling) -> ConfiguredRope {
    if (!scaling) return {{linear_rope(outer_theta, head_dim, 1), max_positions}};
    refuse_partial_rotation(*scaling);
    const double theta = scaling->find("rope_theta", theta_limits).value_or(outer_theta);
    ConfiguredRope rope = read_scaled(*scaling, *scaling, theta, head_dim, max_positions);
    if (rope.longer) scaling->fail("long_factor", "is not supported in a rope by layer type");
    return rope;
  };
  return {read(global), read(local)};
}

std::vector<ConfiguredRope> read_proportional_ropes(const JsonObject& config, int64_t global_dim,
                                                    int64_t local_dim, int64_t max_positions) {
  for (const std::string_view key : {"rope_scaling", "rope_theta"}) {
    if (config.has(key)) config.fail(key, "belongs in rope_parameters, by layer type");
  }
  const JsonObject by_type =
      config.find<JsonObject>("rope_parameters")
          .value_or(JsonObject::parse(
              R"({"sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
          "full_attention": {"rope_type": "proportional", "rope_theta": 1e6,
                             "partial_rotary_factor": 0.25}})",
              "the default ropes"));
  require_layer_types(by_type);
  const auto read = [&](std::string_view layer_type, int64_t head_dim) -> ConfiguredRope {
    require_whole_pairs(config, head_dim);
    const auto own = by_type.get<JsonObject>(layer_type);
    const double theta = own.get("rope_theta", theta_limits);
    const auto type = own.get<std::string>("rope_type");
    if (type != "default" && type != "linear" && type != "proportional") {
      own.refuse("rope_type",
                 "this family's supported rope types are default, linear and proportional");
    }
    if (type != "proportional") {
      refuse_partial_rotation(own);
      return read_scaled(own, own, theta, head_dim, max_positions);
    }
    RopeSpec rope = linear_rope(theta, head_dim, own.find("factor", factor_limits).value_or(1));
    const double part = own.find<double>("partial_rotary_factor", {0, 1}).value_or(1);
    const auto turned = static_cast<int64_t>(part * static_cast<double>(head_dim) / 2);
    std::fill(rope.frequencies.begin() + turned, rope.frequencies.end(), 0.0F);
    return {{rope, max_positions}};
  };
  return {read("full_attention", global_dim), read("sliding_attention", local_dim)};
}

}  // namespace shardlm
