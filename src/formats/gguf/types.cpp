#include "formats/gguf/types.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace shardlm::gguf {
namespace {

constexpr auto readable_types = std::to_array<TypeTraits>({
    {Type::f32, "F32", 1, 4, DType::f32},
    {Type::f16, "F16", 1, 2, DType::f16},
    {Type::bf16, "BF16", 1, 2, DType::bf16},
    {Type::q8_0, "Q8_0", 32, 34},
    {Type::q5_1, "Q5_1", 32, 24},
    {Type::q5_0, "Q5_0", 32, 22},
    {Type::q4_1, "Q4_1", 32, 20},
    {Type::q4_0, "Q4_0", 32, 18},
    {Type::iq4_nl, "IQ4_NL", 32, 18},
    {Type::mxfp4, "MXFP4", 32, 17},
    {Type::q6_k, "Q6_K", 256, 210},
    {Type::q5_k, "Q5_K", 256, 176},
    {Type::q4_k, "Q4_K", 256, 144},
    {Type::q3_k, "Q3_K", 256, 110},
    {Type::q2_k, "Q2_K", 256, 84},
    {Type::iq4_xs, "IQ4_XS", 256, 136},
    {Type::iq3_s, "IQ3_S", 256, 110},
    {Type::iq3_xxs, "IQ3_XXS", 256, 98},
    {Type::iq2_s, "IQ2_S", 256, 82},
    {Type::iq2_xs, "IQ2_XS", 256, 74},
    {Type::iq2_xxs, "IQ2_XXS", 256, 66},
});

constexpr auto other_types = std::to_array<std::pair<uint32_t, std::string_view>>({
    {9, "Q8_1"},
    {15, "Q8_K"},
    {19, "IQ1_S"},
    {24, "I8"},
    {25, "I16"},
    {26, "I32"},
    {27, "I64"},
    {28, "F64"},
    {29, "IQ1_M"},
    {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"},
    {33, "Q4_0_8_8"},
    {34, "TQ1_0"},
    {35, "TQ2_0"},
    {40, "NVFP4"},
    {41, "Q1_0"},
    {42, "Q2_0"},
    {43, "F8_E4M3"},
});

}  // namespace

const TypeTraits* find_type(uint32_t number) {
  const auto* found = std::ranges::find(readable_types, number, [](const TypeTraits& traits) {
    return static_cast<uint32_t>(traits.type);
  });
  return found == readable_types.end() ? nullptr : found;
}

const TypeTraits& traits_of(Type type) {
  return *find_type(static_cast<uint32_t>(type));
}

std::string name_of_type(uint32_t number) {
  if (const TypeTraits* traits = find_type(number)) return std::string(traits->name);
  for (const auto& [other, name] : other_types) {
    if (other == number) return std::string(name);
  }
  return fmt::format("number {}", number);
}

}  // namespace shardlm::gguf
