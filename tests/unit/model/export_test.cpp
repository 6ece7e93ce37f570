#include "model/export/export.h"

#include <gmock/gmock.h>
#include <sys/inotify.h>
#include <unistd.h>

#include <array>
#include <set>
#include <string>
#include <vector>

#include "formats/files/durable_file.h"
#include "formats/json/json_object.h"
#include "model/adapters/adapter.h"
#include "model/families/family.h"
#include "model/parameters/float_rows.h"
#include "model/parameters/initial_parameters.h"
#include "support/file_size_limit.h"
#include "support/files_in.h"
#include "support/input_error.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::ElementsAre;

std::vector<float> values_of(const ParameterSource& source, const Parameter& parameter,
                             Range rows) {
  std::vector<float> values(rows.size() * parameter.columns);
  read_float_rows(source, parameter, rows, values);
  return values;
}

std::vector<float> values_of(const ParameterSource& source, const Parameter& parameter) {
  return values_of(source, parameter, {0, parameter.rows});
}

// GPT-2 has plain, transposed, fused and tied tensors.
class Export : public testing::Test {
 protected:
  Export() { configure(5, 70); }

  void configure(int vocabulary, int width) {
    base.write("config.json",
               fmt::format(R"({{"model_type": "gpt2", "vocab_size": {}, "n_positions": 3,
                   "n_embd": 36, "n_head": 2, "n_layer": 1, "n_inner": {},
                   "torch_dtype": "float16"}})",
                           vocabulary, width));
    spec = read_model_spec(base.path());
  }

  void save(DType dtype = DType::f32) { export_model(settings, spec, *source, dtype); }

  void expect_saved(DType dtype = DType::f32) {
    const auto saved = open_checkpoint(output.path(), read_model_spec(output.path()));
    for (const Parameter& parameter : spec.parameters) {
      std::vector<float> expected = values_of(*source, parameter);
      for (float& value : expected) {
        if (dtype == DType::bf16) value = float_from_bf16(bf16_from_float(value));
      }
      EXPECT_EQ(saved->dtype(parameter), dtype);
      EXPECT_TRUE(values_of(*saved, parameter) == expected) << parameter.name;
    }
  }

  TempDir base;
  TempDir output;
  ModelSpec spec;
  ExportSettings settings{.base_folder = base.path(), .base_name = "a/b", .output = output.path()};
  std::unique_ptr<ParameterSource> source = random_parameters(DType::f32);
  LoraSettings lora{.rank = 3, .alpha = 6};
};

TEST_F(Export, GivesBackTensorsLargerThanItsPieces) {
  configure(15000, 15000);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    save(dtype);
    expect_saved(dtype);
  }
  const JsonObject config = JsonObject::read(output.path() / "config.json");
  EXPECT_EQ(config.get<std::string>("dtype"), "bfloat16");
  EXPECT_EQ(config.get<std::string>("torch_dtype"), "bfloat16");
}

TEST_F(Export, ReplacesAnEarlierOneOfAnyKindAndNothingElse) {
  output.write("notes.txt", "");
  output.write("chat_template.jinja", "stale");
  output.write("model-00001-of-00009.safetensors.partial", "");
  save();
  EXPECT_THAT(files_in(output.path()),
              ElementsAre("config.json", "model.safetensors", "notes.txt"));

  settings.max_file_bytes = 30'000;
  save();
  expect_saved();
  EXPECT_THAT(
      files_in(output.path()),
      ElementsAre("config.json", "model-00001-of-00002.safetensors",
                  "model-00002-of-00002.safetensors", "model.safetensors.index.json", "notes.txt"));

  write_export(prepare_adapter_export(settings, spec, lora), *source);
  EXPECT_THAT(files_in(output.path()),
              ElementsAre("adapter_config.json", "adapter_model.safetensors", "notes.txt"));
}

TEST_F(Export, NeverLeavesTheFolderWithoutWeightsIfOnlyTheyChange) {
  save();
  const int watcher = inotify_init1(IN_NONBLOCK);
  ASSERT_GE(inotify_add_watch(watcher, output.path().c_str(), IN_DELETE), 0);
  std::array<char, 4096> deletions{};
  source = initial_parameters(base.path(), spec, 7);
  save();
  expect_saved();
  EXPECT_EQ(read(watcher, deletions.data(), deletions.size()), -1);

  // The earlier weights must not be seen beside another tokenizer.
  base.write("vocab.json", "{}");
  save();
  EXPECT_GT(read(watcher, deletions.data(), deletions.size()), 0);
  close(watcher);
  base.write("vocab.json", "[]");
  save();
  EXPECT_EQ(read_text_file(output.path() / "vocab.json"), "[]");
}

TEST_F(Export, NeedsItsBaseNoMoreOncePreparedAndKnowsItsSize) {
  base.write("tokenizer.json", "{}");
  const PreparedExport prepared = prepare_model_export(settings, spec, DType::f32);
  std::filesystem::remove(base.path() / "config.json");
  base.write("tokenizer.json", "changed");
  EXPECT_FALSE(holds_export(output.path()));
  write_export(prepared, *source);
  expect_saved();
  EXPECT_TRUE(holds_export(output.path()));
  EXPECT_EQ(read_text_file(output.path() / "tokenizer.json"), "{}");
  EXPECT_GE(prepared.size_bytes(), export_bytes_in(output.path()));
  EXPECT_LT(prepared.size_bytes(), export_bytes_in(output.path()) + 20'000);
}

TEST_F(Export, GivesATensorPastTheLimitAFileOfItsOwn) {
  settings.max_file_bytes = 1;
  save();
  expect_saved();
}

TEST_F(Export, KeepsTheEarlierOneOnAFullDisk) {
  save(DType::bf16);
  const auto save_too_much = [&] {
    const FileSizeLimit limit(10'000);
    save();
  };
  EXPECT_THROW(save_too_much(), WriteError);
  expect_saved(DType::bf16);
  EXPECT_THAT(files_in(output.path()), ElementsAre("config.json", "model.safetensors"));
}

TEST_F(Export, CopiesWhatLinksLeadTo) {
  create_symlink(base.write("blob", "{}"), base.path() / "tokenizer.json");
  save();
  EXPECT_FALSE(is_symlink(output.path() / "tokenizer.json"));
  EXPECT_EQ(read_text_file(output.path() / "tokenizer.json"), "{}");
}

TEST_F(Export, PutsAnOverridingTemplateInThePlaceOfEveryCopy) {
  base.write("chat_template.jinja", "old");
  base.write("tokenizer_config.json", R"({"chat_template": "older", "eos_token": "."})");
  settings.chat_template = output.write("chat_template.jinja", "new");
  save();
  EXPECT_EQ(read_text_file(output.path() / "chat_template.jinja"), "new");
  const JsonObject config = JsonObject::read(output.path() / "tokenizer_config.json");
  EXPECT_EQ(config.get<std::string>("chat_template"), "new");
  EXPECT_EQ(config.get<std::string>("eos_token"), ".");
}

TEST_F(Export, RefusesTheFolderOfItsBase) {
  settings.output = base.path() / ".";
  EXPECT_THAT([&] { save(); }, refuses_with("would be overwritten"));
}

TEST_F(Export, WritesAnAdapterThatMergesToTheSameBitsInAnyPieces) {
  write_export(prepare_adapter_export(settings, spec, lora), *source);
  const auto merged = merge_adapter(random_parameters(DType::f32), spec, output.path());
  const Parameter& key = spec.parameters[std::get<0>(spec.layers[0].mixer).key.weight];
  const LoraModule module = plan_adapter(spec, lora).modules.front();
  const std::vector<float> weight = values_of(*source, key);
  const std::vector<float> a = values_of(*source, module.a);
  const std::vector<float> b = values_of(*source, module.b, {36, 72});
  const std::vector<float> whole = values_of(*merged, key);
  for (int64_t row = 0; row < 36; ++row) {
    const std::vector<float> alone = values_of(*merged, key, {row, row + 1});
    for (int64_t column = 0; column < 36; ++column) {
      double expected = weight[(row * 36) + column];
      for (int64_t inner = 0; inner < 3; ++inner) {
        expected += 2.0 * b[(row * 3) + inner] * a[(inner * 36) + column];
      }
      ASSERT_NEAR(alone[column], expected, 1e-7);
      ASSERT_EQ(alone[column], whole[(row * 36) + column]);
    }
  }
}

TEST_F(Export, FindsLoraTargetsByWholePartsOfTheirNames) {
  const auto names = [&](const std::vector<std::string>& targets) {
    std::vector<std::string> found;
    for (const LoraModule& module : plan_adapter(spec, {.rank = 1, .targets = targets}).modules) {
      found.push_back(module.name.substr(std::string_view("transformer.h.0.").size()));
    }
    return found;
  };
  EXPECT_THAT(names({}), ElementsAre("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"));
  EXPECT_THAT(names({"c_proj"}), ElementsAre("attn.c_proj", "mlp.c_proj"));
  EXPECT_THAT(names({"mlp.c_proj", "c_attn"}), ElementsAre("attn.c_attn", "mlp.c_proj"));
  for (const std::string target : {"proj", "wpe", "ln_1", ""}) {
    EXPECT_THAT([&] { names({target}); },
                refuses_with("it has wte, lm_head, c_attn, c_proj, c_fc"));
  }
}

TEST_F(Export, StartsFromRowsThatDependOnlyOnTheSeed) {
  const auto first = initial_parameters(base.path(), spec, 1);
  const auto again = initial_parameters(base.path(), spec, 1);
  const auto other = initial_parameters(base.path(), spec, 2);
  std::set<float> first_values;
  for (const Parameter& parameter : spec.parameters) {
    const std::vector<float> whole = values_of(*first, parameter);
    EXPECT_EQ(values_of(*again, parameter, {2, parameter.rows}),
              std::vector(whole.begin() + (2 * parameter.columns), whole.end()));
    if (parameter.is_vector) continue;
    EXPECT_NE(values_of(*other, parameter), whole);
    EXPECT_TRUE(first_values.insert(whole[0]).second) << parameter.name;
  }
}

}  // namespace
}  // namespace shardlm
