#include "formats/weights/weight_files.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "formats/gguf/config.h"
#include "formats/json/json_object.h"
#include "formats/weights/tensor_names.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view single_name = "model.safetensors";
constexpr std::string_view index_name = "model.safetensors.index.json";

// Only the name is judged: the hub's cache is made of links that lead out of the folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  const bool is_plain = !name.empty() && printable(name) == name;
  return is_plain && path.is_relative() && std::ranges::find(path, "..") == path.end();
}

JsonObject read_weight_map(const fs::path& index) {
  return JsonObject::read(index).get<JsonObject>("weight_map");
}

bool is_skipped(std::string_view tensor_name) {
  return !skipped_part_of(tensor_name).empty();
}

using NameFilter = std::function<bool(std::string_view tensor_name)>;

std::set<std::string> shards_with(const fs::path& index, const NameFilter& is_wanted) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : read_weight_map(index).members<std::string>()) {
    if (is_wanted(name)) shards.insert(shard);
  }
  return shards;
}

TensorTable open_shards(const fs::path& folder, const NameFilter& is_wanted) {
  const JsonObject weight_map = read_weight_map(folder / index_name);
  std::map<std::string, TensorTable> shards;
  TensorTable tensors;
  for (const auto& [name, shard_name] : weight_map.members<std::string>()) {
    if (!is_wanted(name)) continue;
    if (!shards.contains(shard_name)) {
      if (!stays_inside(shard_name)) weight_map.refuse(name, "must name a file in the same folder");
      if (!has_entry(folder / shard_name)) {
        weight_map.refuse(name, "that file is missing; download the model again");
      }
      shards.emplace(shard_name, open_safetensors(folder / shard_name));
    }
    auto tensor = shards.at(shard_name).extract(name);
    if (tensor.empty()) weight_map.refuse(name, "that file has no such tensor");
    tensors.insert(std::move(tensor));
  }
  // transformers loads all that a shard holds, whether or not the index lists it.
  for (auto& [shard_name, unlisted] : shards) {
    tensors.merge(unlisted);
  }
  return tensors;
}

struct OtherWeights {
  std::string_view prefix;
  std::string_view suffix;
  std::string_view advice;
};

constexpr std::string_view convert_advice =
    "is not in the safetensors format; load the model with transformers and call save_pretrained";

constexpr auto other_weights = std::to_array<OtherWeights>({
    {"model-", ".safetensors", "is a shard, which needs the index; download the model again"},
    {"adapter_model", "", "is an adapter, not a whole model"},
    {"pytorch_model", ".bin", convert_advice},
    {"tf_model", ".h5", convert_advice},
    {"flax_model", ".msgpack", convert_advice},
    {"", ".gguf", "is a GGUF file; name the file itself"},
    {"", ".safetensors", "is not read under that name"},
});

InputError no_weights(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);

  const std::string message =
      fmt::format("{}: has no {} or {}", folder.string(), single_name, index_name);
  for (const OtherWeights& other : other_weights) {
    for (const std::string& name : names) {
      if (name.starts_with(other.prefix) && name.ends_with(other.suffix)) {
        return InputError("{}: {} {}", message, printable(name), other.advice);
      }
    }
  }
  return InputError(message);
}

TensorTable open_files(const fs::path& folder, const NameFilter& is_wanted) {
  if (has_entry(folder / single_name)) return open_safetensors(folder / single_name);
  if (has_entry(folder / index_name)) return open_shards(folder, is_wanted);
  throw no_weights(folder);
}

}  // namespace

TensorTable open_weight_files(const fs::path& folder,
                              std::span<const std::string_view> name_endings) {
  TensorTable tensors = open_files(folder, [&](std::string_view name) {
    const auto ends_name = [&](std::string_view ending) { return name.ends_with(ending); };
    return !is_skipped(name) &&
           (name_endings.empty() || std::ranges::any_of(name_endings, ends_name));
  });
  std::erase_if(tensors, [](const auto& entry) { return is_skipped(entry.first); });
  return tensors;
}

TensorTable open_prediction_head_files(const fs::path& folder) {
  TensorTable tensors = open_files(folder, is_in_prediction_head);
  std::erase_if(tensors, [](const auto& entry) { return !is_in_prediction_head(entry.first); });
  return tensors;
}

std::vector<fs::path> list_weight_files(const fs::path& folder) {
  if (gguf::is_model_file(folder)) return gguf::ModelFile(folder).parts();
  if (has_entry(folder / single_name)) return {folder / single_name};
  if (!has_entry(folder / index_name)) throw no_weights(folder);
  std::vector<fs::path> files{folder / index_name};
  std::set<std::string> shards = list_shards(folder / index_name);
  shards.merge(list_prediction_head_shards(folder / index_name));
  for (const std::string& shard : shards) {
    files.push_back(folder / shard);
  }
  return files;
}

std::set<std::string_view> list_skipped_parts(const fs::path& folder) {
  std::set<std::string_view> parts;
  const auto add_parts = [&](const auto& entries) {
    for (const auto& [name, place] : entries) {
      if (is_skipped(name)) parts.insert(skipped_part_of(name));
    }
  };
  if (gguf::is_model_file(folder)) {
    const gguf::ModelFile file(folder);
    if (has_prediction_head(file)) parts.insert(prediction_head_part);
    for (const auto& [name, entry] : file.tensors()) {
      if (const std::string_view tower = tower_of(file, name); !tower.empty()) parts.insert(tower);
    }
  } else if (has_entry(folder / single_name)) {
    add_parts(open_safetensors(folder / single_name));
  } else if (has_entry(folder / index_name)) {
    add_parts(read_weight_map(folder / index_name).members<std::string>());
  }
  return parts;
}

std::set<std::string> list_shards(const fs::path& index) {
  return shards_with(index, std::not_fn(is_skipped));
}

std::set<std::string> list_prediction_head_shards(const fs::path& index) {
  return shards_with(index, is_in_prediction_head);
}

void refuse_gguf_folder(const fs::path& folder) {
  std::set<fs::path> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".gguf") files.insert(entry.path());
  }
  if (files.empty()) return;
  throw InputError("{}: has no config.json. For a GGUF file, name the file itself, as in {}",
                   folder.string(), printable(files.begin()->native()));
}

}  // namespace shardlm
