#include "model/parameters/fingerprint.h"

#include <fmt/format.h>
#include <algorithm>
#include <span>
#include <string_view>
#include <vector>

#include "base/checksum.h"
#include "model/adapters/saved_adapter.h"

namespace shardlm {
namespace {

// Empty for the families that have none of these, whose stored checksums must not change.
std::string describe_extras(const ModelSpec& spec) {
  std::string text;
  if (spec.embedding_scale != 1) {
    text += fmt::format("embedding {};", leading_bits(spec.embedding_scale));
  }
  if (spec.logit_scale != 1) text += fmt::format("logits {};", leading_bits(spec.logit_scale));
  if (spec.logit_cap != 0) text += fmt::format("cap {};", leading_bits(spec.logit_cap));
  if (spec.final_mix) text += fmt::format("mix {};", leading_bits(spec.final_mix->norm.epsilon));
  for (const LayerSpec& layer : spec.layers) {
    if (layer.output_scale != 1) text += fmt::format("scale {};", leading_bits(layer.output_scale));
    for (const NormSpec& norm : {layer.mixer_output_norm, layer.mlp_output_norm}) {
      if (norm.kind != NormKind::none) text += fmt::format("norm {};", leading_bits(norm.epsilon));
    }
    if (layer.ngrams) text += layer.ngrams->describe() + ';';
    const auto* attention = std::get_if<AttentionSpec>(&layer.mixer);
    if (attention == nullptr) continue;
    if (spec.ropes.size() > 1 || (!spec.ropes.empty() && !attention->rope)) {
      text += fmt::format("rope {};", attention->rope.value_or(-1));
    }
    if (const auto [rate, period] = attention->growth; rate != 0) {
      text += fmt::format("growth {} {};", leading_bits(rate), period);
    }
  }
  for (const Parameter& parameter : spec.parameters) {
    if (parameter.offset != 0) text += fmt::format("offset {};", leading_bits(parameter.offset));
  }
  return text;
}

// What config.json decides, and the parameters' shapes do not show.
std::string describe_computation(const ModelSpec& spec) {
  const auto describe = [](const auto& part) { return part.describe(); };
  std::string text = fmt::format("{};", leading_bits(spec.final_norm.epsilon));
  for (const LayerSpec& layer : spec.layers) {
    text += fmt::format("{} {} {} {};", leading_bits(layer.mixer_norm.epsilon),
                        std::visit(describe, layer.mixer), leading_bits(layer.mlp_norm.epsilon),
                        std::visit(describe, layer.mlp));
  }
  for (const RopeSpec& rope : spec.ropes) {
    for (const float frequency : rope.frequencies) {
      text += fmt::format("{} ", leading_bits(frequency));
    }
    text += fmt::format("{};", leading_bits(rope.scale));
  }
  return text + describe_extras(spec);
}

// A model may have 100,000 matrices of experts, and each sample of one is a seek.
bool is_sampled(const Parameter& parameter) {
  const auto& stack = parameter.stacked;
  return !stack || stack->index == 0 || stack->index == stack->count - 1;
}

class Checksum {
 public:
  void add(std::span<const std::byte> bytes) {
    for (const std::byte byte : bytes) {
      value_ = (value_ ^ std::to_integer<uint64_t>(byte)) * 0x100000001B3U;
    }
  }

  void add_row(const ParameterSource& source, const Parameter& parameter, int64_t row) {
    std::vector<std::byte> bytes(parameter.columns * size_of(source.dtype(parameter)));
    source.read_rows(parameter, {row, row + 1}, bytes);
    add(bytes);
  }

  // Each shard may be a file of its own.
  void add_shard_ends(const NgramTable& table) {
    add(std::as_bytes(std::span(table.multipliers)));
    std::vector<float> values(table.shards() * table.columns);
    std::vector<RowTable::Request> requests(table.shards());
    for (int64_t shard = 0; shard < table.shards(); ++shard) {
      requests[shard] = {table.rows_of_shard(shard).end - 1, &values[shard * table.columns]};
    }
    table.values->look_up(requests);
    add(std::as_bytes(std::span(values)));
  }

  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

}  // namespace

std::string describe_model(const ModelSpec& spec, const ParameterSource& base) {
  Checksum checksum;
  const std::string computation = describe_computation(spec);
  checksum.add(std::as_bytes(std::span(computation)));
  int64_t count = 0;
  for (const Parameter& parameter : spec.parameters) {
    if (is_sampled(parameter)) checksum.add_row(base, parameter, 0);
    count += parameter.rows * parameter.columns;
  }
  for (const LayerSpec& layer : spec.layers) {
    if (layer.ngrams && layer.ngrams->table.values) checksum.add_shard_ends(layer.ngrams->table);
  }
  return fmt::format("{} with {} parameters, checksum {:016x}", spec.family, count,
                     checksum.value());
}

// Added tokens are an embedding's last rows, and an unfinished copy ends in zeros.
std::string describe_copy(const ModelSpec& spec, const ParameterSource& parameters) {
  Checksum checksum;
  const auto add_factors = [&](const LoraModule& module) {
    checksum.add_row(parameters, module.a, module.a.rows - 1);
    checksum.add_row(parameters, module.b, module.b.rows - 1);
  };
  for (const Parameter& parameter : spec.parameters) {
    if (!is_sampled(parameter)) continue;
    for (const auto& [adapter, factors] : parameter.adapters) {
      if (factors.rank > 0)
        add_factors(attached_module_of(parameter, adapter, /*is_lookup=*/false));
      if (factors.lookup_rank > 0)
        add_factors(attached_module_of(parameter, adapter, /*is_lookup=*/true));
    }
    // A row of a transposed matrix takes a read for each element.
    if (!parameter.transposed) checksum.add_row(parameters, parameter, parameter.rows / 2);
    checksum.add_row(parameters, parameter, parameter.rows - 1);
  }
  return fmt::format("{} and {:016x}, context {}", describe_model(spec, parameters),
                     checksum.value(), spec.context);
}

std::string describe_starting_adapter(ModelSpec spec, const LoraSettings& lora) {
  if (!lora.start) return "none";
  const SavedAdapter adapter = open_adapter(*lora.start, spec, AdapterUse::training);
  uint64_t checksum = 0;
  const auto add = [&](const auto& values) {
    checksum = checksum_of(std::as_bytes(std::span(values)), checksum);
  };
  const auto add_matrix = [&](const std::string& name, const StoredMatrix& matrix) {
    add(name);
    const int64_t piece_rows = divide_up(mebibyte, matrix.columns());
    for (int64_t first = 0; first < matrix.rows(); first += piece_rows) {
      add(matrix.read_rows({first, std::min(matrix.rows(), first + piece_rows)}));
    }
  };
  for (const SavedModule& each : adapter.modules) {
    add(std::vector{each.module.scale});
    add_matrix(each.module.a.name, each.a);
    add_matrix(each.module.b.name, each.b);
  }
  for (const auto& [name, matrix] : adapter.replaced) {
    add_matrix(name, matrix);
  }
  return fmt::format("checksum {:016x}", checksum);
}

}  // namespace shardlm
