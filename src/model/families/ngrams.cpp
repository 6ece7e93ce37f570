#include "model/families/ngrams.h"

#include <fmt/format.h>
#include <algorithm>
#include <limits>
#include <set>

#include "model/families/builder.h"
#include "model/parameters/random_bits.h"

namespace shardlm {
namespace {

constexpr int64_t largest_int32 = std::numeric_limits<int32_t>::max();

// They count from one.
std::set<int64_t> read_ngram_layers(const JsonObject& config, const std::vector<bool>& recurs) {
  if (!config.is_set("ple_layer_ids")) return {};
  const auto numbers = config.get<std::vector<int64_t>>("ple_layer_ids");
  for (const int64_t number : numbers) {
    if (number < 1 || number > std::ssize(recurs)) {
      config.refuse("ple_layer_ids", fmt::format("the layers count from 1 to {}", recurs.size()));
    }
    if (!recurs[number - 1]) {
      config.refuse("ple_layer_ids",
                    fmt::format("layer {}, counted from 1, is not of linear_attention", number));
    }
  }
  return {numbers.begin(), numbers.end()};
}

int32_t read_ngram_eos_id(const JsonObject& config) {
  constexpr std::string_view key = "eos_token_id";
  std::optional<int64_t> id;
  if (!config.is_list(key)) {
    id = config.find<int64_t>(key);
  } else if (config.is_set(key)) {
    id = config.get<std::vector<int64_t>>(key).front();
  }
  if (!id || *id < 0 || *id > largest_int32) {
    config.fail(key, "must name a token, as the n-grams of ple_layer_ids start anew after it");
  }
  return static_cast<int32_t>(*id);
}

// Odd, and so small that no token's product overflows.
std::vector<int64_t> ngram_multipliers(uint64_t seed, int64_t count, int64_t vocabulary) {
  const int64_t choices = std::numeric_limits<int64_t>::max() / vocabulary / 2;
  std::vector<int64_t> multipliers(count);
  for (int64_t index = 0; index < count; ++index) {
    multipliers[index] = (2 * static_cast<int64_t>(random_bits(seed, index + 1) % choices)) + 1;
  }
  return multipliers;
}

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number > 1;
}

// The heads of all layers have consecutive primes for their sizes.
void deal_head_rows(int64_t least_rows, Range heads, NgramTable& table) {
  for (int64_t head = 0, size = least_rows; head < heads.end; ++size) {
    if (!is_prime(size) || head++ < heads.begin) continue;
    table.head_starts.push_back(table.rows);
    table.head_rows.push_back(size);
    table.rows += size;
  }
}

// `index` counts the layers that have one.
NgramTable read_ngram_table(const JsonObject& config, const ModelSpec& spec, std::string module,
                            int64_t index) {
  const int64_t length = config.find<int64_t>("ngram_size", {2, 8}).value_or(3);
  const int64_t heads = (length - 1) * config.find<int64_t>("heads_per_ngram", {1, 64}).value_or(8);
  const int64_t width = config.find("ple_embed_dim", hidden_limits).value_or(spec.hidden);
  if (width % heads != 0) {
    config.fail("ple_embed_dim",
                fmt::format("is {}, which {} heads do not divide: heads_per_ngram for each length "
                            "from 2 to ngram_size",
                            width, heads));
  }
  const auto count = [&](std::string_view key, int64_t usual) {
    return config.find<int64_t>(key, {1, largest_int32}).value_or(usual);
  };
  const auto seed = static_cast<uint64_t>(config.find<int64_t>("seed").value_or(1234));
  NgramTable table{
      .module = std::move(module),
      .eos_id = read_ngram_eos_id(config),
      .multipliers = ngram_multipliers(seed + (10007 * index), length, spec.vocabulary),
      .columns = width / heads};
  deal_head_rows(count("ngram_vocab_size_base", 20'000'000), Range{index, index + 1}.scaled(heads),
                 table);
  table.rows = round_up(table.rows, count("make_ngram_vocab_size_divisible_by", 128));
  table.shard_rows =
      divide_up(table.rows, config.find<int64_t>("split_ngram_parts", {1, 65536}).value_or(512));
  return table;
}

}  // namespace

std::optional<NgramSpec> add_ngrams(LlamaBuilder& build, const JsonObject& config,
                                    const std::vector<bool>& recurs, const std::string& module,
                                    int64_t layer) {
  const std::set<int64_t> numbers = read_ngram_layers(config, recurs);
  const auto found = numbers.find(layer + 1);
  if (found == numbers.end()) return std::nullopt;
  ModelSpec& spec = build.spec();
  const NgramTable table = read_ngram_table(config, spec, module + ".ple.ple_embedding",
                                            std::distance(numbers.begin(), found));
  const int64_t inputs = table.columns * std::ssize(table.head_rows);
  const int64_t width = spec.residual_columns();
  const int64_t taps = config.find<int64_t>("ple_conv_kernel_size", {1, max_taps}).value_or(4);
  return NgramSpec{
      .streams = spec.streams,
      .table = table,
      .key = add_linear(spec, module + ".ple.key_proj", width, inputs, /*has_bias=*/false),
      .value =
          add_linear(spec, module + ".ple.value_proj", spec.hidden, inputs, /*has_bias=*/false),
      .key_norm = build.norm(module + ".ple.norm_key", width),
      .query_norm = build.norm(module + ".ple.norm_query", width),
      .convolution_norm = build.norm(module + ".ple.norm_conv", width),
      .filters = add_parameter(spec, {.name = module + ".ple.conv1d.weight",
                                      .rows = width,
                                      .columns = taps,
                                      .is_filter = true})};
}

}  // namespace shardlm
