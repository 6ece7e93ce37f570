// The header of a GGUF file: typed metadata by key, then each tensor's name, shape, type and place.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "formats/files/binary_file.h"
#include "formats/gguf/types.h"
#include "formats/json/json_object.h"

namespace shardlm::gguf {

constexpr std::string_view magic = "GGUF";
constexpr int64_t default_alignment = 32;

// The types of the metadata's values, by their numbers in a file.
enum class ValueType : uint8_t { u8, i8, u16, i16, u32, i32, f32, flag, text, list, u64, i64, f64 };

// The file ends within its header.
class TruncatedHeader : public InputError {
 public:
  using InputError::InputError;
};

struct TensorEntry {
  std::shared_ptr<const BinaryFile> file;
  Type type = Type::f32;
  // As PyTorch would have it, with the columns last.
  std::vector<int64_t> shape;
  // Where it is in the file, which may not reach that far.
  Range bytes;
};

using TensorEntries = std::map<std::string, TensorEntry, std::less<>>;

class Header {
 public:
  // Throws InputError unless it is well formed, and every tensor has a type that we read.
  explicit Header(const std::filesystem::path& path);

  // Without the long lists, which only a tokenizer has.
  const JsonObject& metadata() const { return metadata_; }
  const std::vector<std::string>& keys() const { return keys_; }
  const TensorEntries& tensors() const { return tensors_; }

  // Each is empty if there is no such key. They are read only when asked for.
  std::vector<std::string> strings(std::string_view key) const;
  std::vector<double> numbers(std::string_view key) const;

  struct List {
    ValueType type = ValueType::u8;
    int64_t count = 0;
    int64_t offset = 0;
  };

 private:
  std::shared_ptr<const BinaryFile> file_;
  std::vector<std::string> keys_;
  std::map<std::string, List, std::less<>> lists_;
  JsonObject metadata_ = JsonObject::parse("{}", "");
  TensorEntries tensors_;
};

}  // namespace shardlm::gguf
