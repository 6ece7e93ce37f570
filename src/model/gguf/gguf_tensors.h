// A model's parameters as the tensors of a new GGUF file.
#pragma once

#include <string_view>
#include <vector>

#include "device/cpu/thread_team.h"
#include "formats/files/durable_file.h"
#include "formats/gguf/writer.h"
#include "model/gguf/tensor_places.h"
#include "model/parameters/parameter_source.h"

namespace shardlm {

// A choice of types for a file's tensors, by llama.cpp's name and number for it.
enum class GgufFileType : uint8_t { f32 = 0, f16 = 1, q8_0 = 7, q4_k_m = 15, bf16 = 32 };

std::string_view name_of(GgufFileType type);

struct GgufTensor {
  struct Part {
    const Parameter* parameter;
    GgufPlace place;
    // The parameter's, which are all of them unless it has a GgufPlace::rest.
    Range rows;
  };

  gguf::Type type = gguf::Type::f32;
  // One below another: the experts of a stack, or the slices of a fused matrix.
  std::vector<Part> parts;
  // Up or down at random, with the odds that keep a weight's mean.
  bool rounds_stochastically = false;

  const std::string& name() const { return parts.front().place.tensor; }
  std::vector<int64_t> shape() const { return parts.front().place.shape(*parts.front().parameter); }
};

gguf::Type choose_gguf_type(const ModelSpec& spec, const Parameter& parameter,
                            std::string_view tensor, GgufFileType type);

// They point into `spec`.
std::vector<GgufTensor> plan_gguf_tensors(const ModelSpec& spec, GgufFileType type);

// Writes those bytes and their padding.
void write_aligned(std::span<const std::byte> bytes, DurableFile& file);

// With its padding. Throws InputError for a value that its type cannot hold.
void write_gguf_tensor(const GgufTensor& tensor, const ParameterSource& source, ThreadTeam& team,
                       DurableFile& file);

}  // namespace shardlm
