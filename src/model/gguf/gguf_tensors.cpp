#include "model/gguf/gguf_tensors.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cmath>
#include <limits>

#include "formats/gguf/blocks.h"
#include "formats/gguf/config.h"
#include "model/gguf/coded_rows.h"
#include "model/parameters/float_rows.h"
#include "model/parameters/random_bits.h"

namespace shardlm {
namespace {

// Q4_K_M spends 6 bits on the head, on a table beside a tied one, and on the values and the down
// projection of the first and the last eighth of the layers and of each third one between.
bool gets_more_bits(const ModelSpec& spec, const Parameter& parameter, std::string_view tensor) {
  if (&parameter == &spec.parameters.at(spec.head)) return true;
  if (parameter.is_table) return spec.head == spec.embedding;
  const auto has = [&](std::string_view part) { return tensor.find(part) != std::string::npos; };
  if (!has(".attn_v.") && !has(".attn_qkv.") && !has(".ffn_down")) return false;
  int64_t layer = 0;
  std::from_chars(&tensor[tensor.find('.') + 1], &tensor.back(), layer);
  const int64_t layers = std::ssize(spec.layers);
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - (layers / 8)) % 3 == 2;
}

bool is_mxfp4_expert(const GgufTensor::Part& part) {
  return part.place.experts > 0 && part.parameter->format == WeightFormat::mxfp4;
}

void pad_after(int64_t bytes, DurableFile& file) {
  file.write(std::vector<std::byte>(round_up(bytes, gguf::default_alignment) - bytes));
}

std::vector<float> dither_for(const Parameter& parameter, int64_t row) {
  const uint64_t seed = random_bits(hash_name(parameter.name), parameter.first_row + row);
  std::vector<float> dither(parameter.columns);
  for (int64_t column = 0; column < parameter.columns; ++column) {
    dither[column] = (static_cast<float>(random_bits(seed, column) >> 40) * 0x1p-24F) - 0.5F;
  }
  return dither;
}

// Each of these returns its bytes.
int64_t copy_mxfp4_expert(const Parameter& parameter, const ParameterSource& source,
                          DurableFile& file) {
  const int64_t coded_bytes = MatrixShape{1, parameter.columns, WeightFormat::mxfp4}.row_bytes();
  const int64_t row_bytes = traits_of(gguf::Type::mxfp4).row_bytes(parameter.columns);
  std::vector<std::byte> words(parameter.rows * coded_bytes);
  source.read_coded_rows(parameter, {0, parameter.rows}, words);
  std::vector<std::byte> blocks(parameter.rows * row_bytes);
  for (int64_t row = 0; row < parameter.rows; ++row) {
    uncode_mxfp4_row(std::span(words).subspan(row * coded_bytes, coded_bytes),
                     std::span(blocks).subspan(row * row_bytes, row_bytes));
  }
  file.write(blocks);
  return std::ssize(blocks);
}

int64_t write_part(const GgufTensor& tensor, const GgufTensor::Part& part,
                   const ParameterSource& source, ThreadTeam& team, DurableFile& file) {
  const gguf::Type type = tensor.type;
  const Parameter& parameter = *part.parameter;
  const GgufPlace& place = part.place;
  const int64_t columns = parameter.columns;
  const int64_t row_bytes = traits_of(type).row_bytes(columns);
  const bool is_wide = type == gguf::Type::f32 || type == gguf::Type::bf16;
  const float most = is_wide ? std::numeric_limits<float>::max() : 65504;
  // Rows that change places are written together.
  const int64_t piece_rows =
      place.row_order.keeps_order() ? divide_up(4 * mebibyte, columns) : parameter.rows;

  for (int64_t first = part.rows.begin; first < part.rows.end; first += piece_rows) {
    const Range rows{first, std::min(part.rows.end, first + piece_rows)};
    std::vector<float> values(rows.size() * columns);
    read_float_rows(source, parameter, rows, values);
    std::vector<float> changed(values.size());
    std::vector<std::byte> blocks(rows.size() * row_bytes);
    std::atomic<bool> fits = true;
    team.for_each(rows.size(), [&](int64_t row) {
      const std::span own = std::span(changed).subspan(row * columns, columns);
      for (int64_t column = 0; column < columns; ++column) {
        const float value = values[(row * columns) + column];
        own[place.column_order(column)] =
            place.is_negated_exponential ? -std::exp(value) : value + parameter.offset;
      }
      if (std::ranges::all_of(own, [&](float value) { return std::abs(value) <= most; })) {
        const auto dither = tensor.rounds_stochastically ? dither_for(parameter, first + row)
                                                         : std::vector<float>();
        quantize(type, own, dither, &blocks[(place.row_order(first + row) - first) * row_bytes]);
      } else {
        fits = false;
      }
    });
    if (!fits) {
      throw InputError("{} has a value that is not finite{}", parameter.name,
                       is_wide ? "" : ", or is too large for that type; try --type bf16");
    }
    file.write(blocks);
  }
  return part.rows.size() * row_bytes;
}

}  // namespace

std::string_view name_of(GgufFileType type) {
  switch (type) {
    case GgufFileType::f32:
      return "f32";
    case GgufFileType::f16:
      return "f16";
    case GgufFileType::bf16:
      return "bf16";
    case GgufFileType::q8_0:
      return "q8_0";
    case GgufFileType::q4_k_m:
      break;
  }
  return "q4_k_m";
}

gguf::Type choose_gguf_type(const ModelSpec& spec, const Parameter& parameter,
                            std::string_view tensor, GgufFileType type) {
  const bool is_positions =
      spec.position_embedding && &parameter == &spec.parameters.at(*spec.position_embedding);
  if (type == GgufFileType::f32 || parameter.is_vector || parameter.is_filter ||
      parameter.stays_unquantized || is_positions) {
    return gguf::Type::f32;
  }
  if (type == GgufFileType::bf16) return gguf::Type::bf16;
  if (type == GgufFileType::f16 || parameter.columns % 32 != 0) return gguf::Type::f16;
  // llama-quantize leaves it alone.
  if (tensor == "per_layer_model_proj.weight") return gguf::Type::f16;
  if (type == GgufFileType::q8_0) return gguf::Type::q8_0;
  const bool has_long_blocks = parameter.columns % 256 == 0;
  if (gets_more_bits(spec, parameter, tensor)) {
    return has_long_blocks ? gguf::Type::q6_k : gguf::Type::q8_0;
  }
  return has_long_blocks ? gguf::Type::q4_k : gguf::Type::q5_0;
}

std::vector<GgufTensor> plan_gguf_tensors(const ModelSpec& spec, GgufFileType type) {
  // ik_llama.cpp reads Gemma 4's experts in no other form.
  const bool joins_experts = gguf::architecture_of(spec.family) == "gemma4";
  const auto places = find_gguf_places(spec, [&](std::string_view name) {
    return joins_experts && name.ends_with(".ffn_gate_up_exps.weight");
  });
  std::vector<GgufTensor> tensors;
  std::map<std::string, size_t> index_of;
  for (const Parameter& parameter : spec.parameters) {
    const GgufPlace& place = places.at(parameter.name);
    const auto [found, is_new] = index_of.emplace(place.tensor, tensors.size());
    if (is_new) tensors.push_back({choose_gguf_type(spec, parameter, place.tensor, type), {}});
    const Range rows{0, place.rest.empty() ? parameter.rows : place.rows};
    tensors[found->second].parts.push_back({&parameter, place, rows});
    if (place.rest.empty()) continue;
    tensors.push_back({tensors[found->second].type,
                       {{&parameter, place.place_of_rest(parameter), {rows.end, parameter.rows}}}});
  }
  for (GgufTensor& tensor : tensors) {
    std::ranges::sort(tensor.parts, {},
                      [](const auto& part) { return part.place.row_of(*part.parameter, 0); });
    if (type != GgufFileType::f32 && std::ranges::all_of(tensor.parts, is_mxfp4_expert)) {
      tensor.type = gguf::Type::mxfp4;
    }
  }
  return tensors;
}

void write_aligned(std::span<const std::byte> bytes, DurableFile& file) {
  file.write(bytes);
  pad_after(std::ssize(bytes), file);
}

void write_gguf_tensor(const GgufTensor& tensor, const ParameterSource& source, ThreadTeam& team,
                       DurableFile& file) {
  int64_t bytes = 0;
  for (const GgufTensor::Part& part : tensor.parts) {
    bytes += tensor.type == gguf::Type::mxfp4 ? copy_mxfp4_expert(*part.parameter, source, file)
                                              : write_part(tensor, part, source, team, file);
  }
  pad_after(bytes, file);
}

}  // namespace shardlm
