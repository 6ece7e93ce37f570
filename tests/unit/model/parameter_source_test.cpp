#include "model/parameters/parameter_source.h"

#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "model/families/family.h"
#include "support/input_error.h"
#include "support/safetensors_bytes.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

std::string read_bytes(const ParameterSource& source, const Parameter& parameter, Range rows) {
  std::string bytes(rows.size() * parameter.columns * size_of(source.dtype(parameter)), '?');
  source.read_rows(parameter, rows, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

std::vector<float> read_values(const ParameterSource& source, const Parameter& parameter) {
  const std::string bytes = read_bytes(source, parameter, {0, parameter.rows});
  std::vector<float> values(parameter.rows * parameter.columns);
  widen(source.dtype(parameter), std::as_bytes(std::span(bytes)).data(), values);
  return values;
}

// A one-layer GPT-2, which has plain, transposed and fused tensors.
class Checkpoint : public testing::Test {
 protected:
  Checkpoint() {
    folder.write("config.json", R"({"model_type": "gpt2", "vocab_size": 5, "n_positions": 3,
                                    "n_embd": 36, "n_head": 2, "n_layer": 1, "n_inner": 70})");
    fill(DType::f32);
  }

  void fill(DType dtype) {
    const std::map<std::string, std::vector<int64_t>> shapes{
        {"wte.weight", {5, 36}},
        {"wpe.weight", {3, 36}},
        {"h.0.ln_1.weight", {36}},
        {"h.0.ln_1.bias", {36}},
        {"h.0.attn.c_attn.weight", {36, 108}},
        {"h.0.attn.c_attn.bias", {108}},
        {"h.0.attn.c_proj.weight", {36, 36}},
        {"h.0.attn.c_proj.bias", {36}},
        {"h.0.ln_2.weight", {36}},
        {"h.0.ln_2.bias", {36}},
        {"h.0.mlp.c_fc.weight", {36, 70}},
        {"h.0.mlp.c_fc.bias", {70}},
        {"h.0.mlp.c_proj.weight", {70, 36}},
        {"h.0.mlp.c_proj.bias", {36}},
        {"ln_f.weight", {36}},
        {"ln_f.bias", {36}},
    };
    for (const auto& [name, shape] : shapes) {
      std::string data(shape[0] * (shape.size() == 2 ? shape[1] : 1) * size_of(dtype), '?');
      for (char& byte : data) {
        // Low bytes make no NaN.
        byte = static_cast<char>(random() % 100);
      }
      tensors["transformer." + name] = {dtype == DType::f32 ? "F32" : "BF16", shape, data};
    }
  }

  std::unique_ptr<ParameterSource> open() {
    folder.write("model.safetensors", safetensors_bytes(tensors));
    spec = read_model_spec(folder.path());
    return open_checkpoint(folder.path(), spec);
  }

  std::string read_whole(const ParameterSource& source, ParameterId id) const {
    return read_bytes(source, spec.parameters[id], {0, spec.parameters[id].rows});
  }

  std::string picked_one_by_one(const Parameter& parameter, Range rows, DType dtype) const {
    const TensorBytes& stored = tensors.at(parameter.name);
    std::string bytes;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t column = 0; column < parameter.columns; ++column) {
        const int64_t stored_row = parameter.first_row + row;
        const int64_t index = parameter.transposed ? (column * stored.shape[1]) + stored_row
                                                   : (stored_row * parameter.columns) + column;
        bytes += stored.data.substr(index * size_of(dtype), size_of(dtype));
      }
    }
    return bytes;
  }

  const std::string embedding = "transformer.wte.weight";
  std::mt19937 random{1};
  TempDir folder;
  std::map<std::string, TensorBytes> tensors;
  ModelSpec spec;
};

TEST_F(Checkpoint, ReadsAnyRowsHoweverTheyAreStored) {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    fill(dtype);
    const auto source = open();
    for (const Parameter& parameter : spec.parameters) {
      ASSERT_EQ(source->dtype(parameter), dtype);
      const auto cut = static_cast<int64_t>(random() % parameter.rows);
      for (const Range rows : {Range{0, cut}, Range{cut, cut}, Range{cut, parameter.rows}}) {
        EXPECT_EQ(read_bytes(*source, parameter, rows), picked_one_by_one(parameter, rows, dtype))
            << parameter.name << " from row " << rows.begin;
      }
    }
  }
}

TEST_F(Checkpoint, NamesMayLackThePrefix) {
  const auto prefixed = std::exchange(tensors, {});
  for (const auto& [name, tensor] : prefixed) {
    tensors[name.substr(name.find('.') + 1)] = tensor;
  }
  const auto source = open();
  EXPECT_EQ(read_whole(*source, spec.embedding), prefixed.at(embedding).data);

  tensors["h.1.ln_1.bias"] = tensors["h.0.ln_1.bias"];
  EXPECT_THAT([&] { open(); }, refuses_with("holds h.1.ln_1.bias"));
}

TEST_F(Checkpoint, OldBuffersAndOtherHeadsAreIgnored) {
  tensors["transformer.h.0.attn.bias"] = {"BOOL", {1}, "x"};
  tensors["transformer.h.0.attn.masked_bias"] = {"F16", {}, "xx"};
  tensors["v_head.summary.weight"] = {"F16", {1}, "xx"};
  EXPECT_NO_THROW(open());
}

TEST_F(Checkpoint, RefusesWeightsThatDoNotFitTheConfig) {
  const auto good = tensors;
  const auto open_and_restore = [&] {
    folder.write("model.safetensors", safetensors_bytes(std::exchange(tensors, good)));
    open_checkpoint(folder.path(), read_model_spec(folder.path()));
  };
  tensors.erase("transformer.ln_f.bias");
  EXPECT_THAT(open_and_restore, refuses_with("lack transformer.ln_f.bias"));
  tensors[embedding].shape = {36, 5};
  EXPECT_THAT(open_and_restore, refuses_with("shape [36, 5], but config.json calls for [5, 36]"));
  tensors[embedding].dtype = "I32";
  EXPECT_THAT(open_and_restore, refuses_with("has type I32"));
  tensors["lm_head.bias"] = {"F16", {1}, "xx"};
  EXPECT_THAT(open_and_restore, refuses_with("holds lm_head.bias"));
  tensors["lm_head.weight"] = {"F16", {1}, "xx"};
  EXPECT_THAT(open_and_restore, refuses_with("lm_head.weight has shape [1]"));
}

TEST_F(Checkpoint, ATiedPairMayBeStoredUnderEitherNameOrBoth) {
  tensors["lm_head.weight"] = tensors[embedding];
  open();
  EXPECT_EQ(spec.head, spec.embedding);

  tensors.erase(embedding);
  const auto source = open();
  EXPECT_EQ(spec.head, spec.embedding);
  EXPECT_EQ(read_whole(*source, spec.embedding), tensors["lm_head.weight"].data);
}

TEST_F(Checkpoint, AHeadThatDiffersInOneValueIsUntied) {
  tensors["lm_head.weight"] = tensors[embedding];
  ++tensors["lm_head.weight"].data.back();
  const auto source = open();
  EXPECT_EQ(read_whole(*source, spec.head), tensors["lm_head.weight"].data);
  EXPECT_EQ(read_whole(*source, spec.embedding), tensors[embedding].data);
}

TEST(RandomParameters, ARowIsTheSameWhicheverRowsAreAskedFor) {
  const auto source = random_parameters(DType::bf16);
  // The second width is more than the pool holds.
  for (const int64_t columns : {33, 200'000}) {
    const Parameter parameter{.name = "a.weight", .rows = 7, .columns = columns};
    EXPECT_TRUE(read_bytes(*source, parameter, {0, 7}) ==
                read_bytes(*source, parameter, {0, 3}) + read_bytes(*source, parameter, {3, 7}));
  }
}

TEST(RandomParameters, RowsAndParametersDiffer) {
  const auto source = random_parameters(DType::f32);
  std::set<std::string> rows;
  for (const Parameter& parameter : {
           Parameter{.name = "a.weight", .rows = 2, .columns = 8},
           Parameter{.name = "a.weight", .rows = 2, .columns = 8, .first_row = 2},
           Parameter{.name = "b.weight", .rows = 2, .columns = 8},
       }) {
    rows.insert(read_bytes(*source, parameter, {0, 1}));
    rows.insert(read_bytes(*source, parameter, {1, 2}));
  }
  EXPECT_EQ(rows.size(), 6U);
}

TEST(RandomParameters, ValuesHaveARealisticSize) {
  using testing::Each;
  using testing::FloatNear;
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    const auto source = random_parameters(dtype);
    EXPECT_THAT(read_values(*source, {.name = "norm.weight", .rows = 99, .is_vector = true}),
                Each(FloatNear(1, 0.1F)));
    EXPECT_THAT(read_values(*source, {.name = "norm.bias", .rows = 99, .is_vector = true}),
                Each(FloatNear(0, 0.1F)));
    double squares = 0;
    for (const float value : read_values(*source, {.name = "a", .rows = 100, .columns = 100})) {
      squares += value * value;
    }
    EXPECT_NEAR(std::sqrt(squares / 10'000), 0.02, 0.001) << name_of(dtype);
  }
}

}  // namespace
}  // namespace shardlm
