#include "formats/weights/safetensors.h"

#include <gmock/gmock.h>

#include <random>
#include <utility>

#include "formats/weights/weight_files.h"
#include "support/input_error.h"
#include "support/safetensors_bytes.h"
#include "support/temp_dir.h"

namespace shardlm {
namespace {

using testing::ElementsAre;

std::string contents(const StoredTensor& tensor) {
  std::string data(tensor.bytes.size(), '?');
  tensor.read(0, std::as_writable_bytes(std::span(data)));
  return data;
}

std::string sample_file() {
  return safetensors_bytes({
      {"empty", {"F32", {0, 3}, ""}},
      {"mask", {"BOOL", {3}, "abc"}},
      {"matrix", {"BF16", {2, 2}, "01234567"}},
      {"scalar", {"F32", {}, "wxyz"}},
  });
}

class Safetensors : public testing::Test {
 protected:
  // Overwriting a file would make the file system wait for the disk.
  std::filesystem::path write_anew(std::string_view bytes) const {
    std::filesystem::remove(folder.path() / "file");
    return folder.write("file", bytes);
  }

  auto opening(std::string_view bytes) const {
    return [path = write_anew(bytes)] { open_safetensors(path); };
  }

  auto opening_folder() const {
    return [path = folder.path()] { open_weight_files(path); };
  }

  void write_index(const std::string& weight_map) const {
    folder.write("model.safetensors.index.json", R"({"weight_map": )" + weight_map + "}");
  }

  TempDir folder;
};

TEST_F(Safetensors, ReadsTensorsOfAnyTypeRankAndAlignment) {
  const TensorTable tensors = open_safetensors(folder.write("file", sample_file()));
  ASSERT_EQ(tensors.size(), 4U);
  EXPECT_EQ(tensors.at("matrix").dtype, DType::bf16);
  EXPECT_THAT(tensors.at("matrix").shape, ElementsAre(2, 2));
  EXPECT_EQ(contents(tensors.at("matrix")), "01234567");
  EXPECT_EQ(contents(tensors.at("scalar")), "wxyz");
  EXPECT_EQ(contents(tensors.at("empty")), "");
  EXPECT_EQ(tensors.at("mask").dtype, std::nullopt);
}

TEST_F(Safetensors, AFileCutAnywhereIsReportedAsTruncated) {
  const std::string whole = sample_file();
  for (size_t size = 0; size < whole.size(); ++size) {
    EXPECT_THAT(opening(whole.substr(0, size)), refuses_with("is truncated")) << size;
  }
}

TEST_F(Safetensors, AFileThatShrinksAfterOpeningIsAnError) {
  const auto path = folder.write("file", sample_file());
  const TensorTable tensors = open_safetensors(path);
  std::filesystem::resize_file(path, sample_file().size() - 1);
  EXPECT_THAT([&] { contents(tensors.at("scalar")); }, refuses_with("truncated"));
}

TEST_F(Safetensors, RefusesMalformedHeaders) {
  const auto tensor = [](const char* dtype, const char* shape, const char* offsets) {
    return fmt::format(R"({{"dtype": "{}", "shape": [{}], "data_offsets": [{}]}})", dtype, shape,
                       offsets);
  };
  const auto only = [&](const char* dtype, const char* shape, const char* offsets) {
    return "{\"t\": " + tensor(dtype, shape, offsets) + "}";
  };
  const std::string whole = tensor("F32", "1", "0, 4");
  const std::vector<std::pair<std::string, std::string>> cases{
      {"[]", "where an object is needed"},
      {"{\"\xC3\": 1}", "UTF-8"},
      {R"({"t": 1})", "t is 1, but must be an object"},
      {R"({"t": {"dtype": "F32"}})", "t.shape is missing"},
      {R"({"__metadata__": {"step": 1}})", "__metadata__.step is 1, but must be a string"},
      {"{\"t\": " + whole + ", \"t\": " + whole + "}", "\"t\" appears twice"},
      {"{\"t\": " + whole + ", \"u\": " + whole + "}", "u overlaps"},
      {only("F33", "1", "0, 4"), "no such type"},
      {only("F32", "-1, -1", "0, 4"), "negative"},
      {only("F32", "4611686018427387905", "0, 4"), "overflows"},
      {only("F32", "2", "0, 4"), "take 8 bytes"},
      {only("F4", "9", "0, 4"), "whole number of bytes"},
      {only("F32", "1", "4, 0"), "a start and an end"},
      {only("F32", "1", "0"), "a start and an end"},
      {only("F32", "1", "9223372036854775803, 9223372036854775807"), "a start and an end"},
      {only("F16", "1", "2, 4"), "gap"},
      {only("F16", "1", "0, 2"), "2 bytes follow"},
  };
  for (const auto& [header, words] : cases) {
    EXPECT_THAT(opening(safetensors_bytes(header, "data")), refuses_with(words)) << header;
  }
}

TEST_F(Safetensors, RandomDamageIsRefusedOrLeavesEveryTensorReadable) {
  std::mt19937 random(1);
  constexpr std::string_view replacements = "0123456789-,:[]{}\"e\xFF";
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    std::string bytes = sample_file();
    const size_t place = random() % bytes.size();
    bytes[place] = replacements[random() % replacements.size()];
    TensorTable tensors;
    try {
      tensors = open_safetensors(write_anew(bytes));
    } catch (const InputError&) {
      ++refused;
    }
    for (const auto& entry : tensors) {
      EXPECT_NO_THROW(contents(entry.second)) << bytes;
    }
  }
  EXPECT_GT(refused, 250);
}

TEST_F(Safetensors, SaysWhatAFileOfAnotherKindIs) {
  EXPECT_THAT(opening("version https://git-lfs.github.com/spec/v1"), refuses_with("git lfs pull"));
  EXPECT_THAT(opening("<!doctype html>"), refuses_with("web page"));
  EXPECT_THAT(opening("PK\x03\x04 archive"), refuses_with("PyTorch"));
  EXPECT_THAT(opening(std::string(8, '\xFF')), refuses_with("not a safetensors file"));
  EXPECT_THAT([&] { open_safetensors(folder.path()); }, refuses_with("not a regular file"));
}

TEST_F(Safetensors, TheIndexDecidesWhichShardATensorComesFrom) {
  folder.write("a", safetensors_bytes({{"x", {"U8", {1}, "1"}}, {"y", {"U8", {1}, "2"}}}));
  folder.write("b", safetensors_bytes({{"y", {"U8", {1}, "3"}}, {"z", {"U8", {1}, "4"}}}));
  write_index(R"({"x": "a", "y": "b"})");
  const TensorTable tensors = open_weight_files(folder.path());
  EXPECT_EQ(contents(tensors.at("x")) + contents(tensors.at("y")) + contents(tensors.at("z")),
            "134");
}

TEST_F(Safetensors, RefusesAnIndexThatItsShardsDoNotBearOut) {
  const std::string shard = folder.write("a", sample_file());
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"mask": "b"})", "is \"b\", but that file is missing"},
      {R"({"other": "a"})", "no such tensor"},
      {R"({"mask": "sub/../../a"})", "same folder"},
      {R"({"mask": ")" + shard + "\"}", "same folder"},
      {R"({"mask": "a\u0000b"})", "same folder"},
      {R"({"mask": ""})", "same folder"},
      {"null", "weight_map is missing"},
  };
  for (const auto& [weight_map, words] : cases) {
    write_index(weight_map);
    EXPECT_THAT(opening_folder(), refuses_with(words)) << weight_map;
  }
}

TEST_F(Safetensors, FollowsLinksAsInTheHubsCache) {
  const TempDir blobs;
  std::filesystem::create_symlink(blobs.path() / "blob", folder.path() / "model.safetensors");
  EXPECT_THAT(opening_folder(), refuses_with("broken link"));
  blobs.write("blob", sample_file());
  EXPECT_EQ(open_weight_files(folder.path()).size(), 4U);
}

TEST_F(Safetensors, AFolderWithoutThemIsToldWhatItHasInstead) {
  EXPECT_THAT(opening_folder(), refuses_with("has no model.safetensors"));
  folder.write("x.gguf", "");
  EXPECT_THAT(opening_folder(), refuses_with("x.gguf is a GGUF file"));
  folder.write("pytorch_model-00001-of-00002.bin", "");
  EXPECT_THAT(opening_folder(), refuses_with("save_pretrained"));
}

}  // namespace
}  // namespace shardlm
