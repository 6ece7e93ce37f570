#include "model/parameters/fingerprint.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <set>
#include <vector>

#include "model/families/family.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

ModelSpec small(const std::string& family) {
  const TempDir folder;
  folder.write("config.json", R"({"model_type": ")" + family + R"(", "vocab_size": 9,
    "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 4})");
  return read_model_spec(folder.path());
}

class Zeros final : public ParameterSource {
 public:
  DType dtype(const Parameter& /*parameter*/) const override { return DType::f32; }
  void read_rows(const Parameter& /*parameter*/, Range /*rows*/,
                 std::span<std::byte> target) const override {
    std::ranges::fill(target, std::byte{0});
  }
};

std::string describe(const ModelSpec& spec) {
  return describe_model(spec, Zeros());
}

TEST(Fingerprint, IsTheOneThatReleasedCheckpointsHold) {
  EXPECT_EQ(describe(small("llama")), "llama with 952 parameters, checksum 7d01e4d4af10aee3");
}

TEST(Fingerprint, ShowsEachThingThatGemmaAdds) {
  const std::vector<std::function<void(ModelSpec&)>> changes{
      [](ModelSpec& spec) { spec.embedding_scale = 2; },
      [](ModelSpec& spec) { spec.layers[1].mixer_output_norm.epsilon = 0.5; },
      [](ModelSpec& spec) { spec.layers[1].mlp_output_norm.epsilon = 0.5; },
      [](ModelSpec& spec) { std::get<AttentionSpec>(spec.layers[1].mixer).rope = 0; },
      [](ModelSpec& spec) { spec.ropes[1].frequencies[1] /= 2; },
      [](ModelSpec& spec) { spec.parameters.back().offset = 2; }};
  std::set<std::string> texts{describe(small("gemma3_text"))};
  for (const auto& change : changes) {
    ModelSpec spec = small("gemma3_text");
    change(spec);
    texts.insert(describe(spec));
  }
  EXPECT_EQ(texts.size(), changes.size() + 1);
}

}  // namespace
}  // namespace shardlm
