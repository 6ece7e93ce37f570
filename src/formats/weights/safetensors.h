// The safetensors format: an 8-byte length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/integers.h"
#include "formats/files/binary_file.h"

namespace shardlm {

// A row-major tensor in a file, which it keeps open.
struct StoredTensor {
  std::shared_ptr<const BinaryFile> file;
  // As the format spells it: "BF16".
  std::string dtype_name;
  // Set for f32, f16 and bf16.
  std::optional<DType> dtype;
  std::vector<int64_t> shape;
  // Where it is in the file.
  Range bytes;

  // `offset_bytes` counts from the tensor's start.
  void read(int64_t offset_bytes, std::span<std::byte> target) const;
};

using TensorTable = std::map<std::string, StoredTensor, std::less<>>;

// Reads the header. Throws InputError unless it is well formed and accounts for every byte of the
// file exactly once. `remedy` is the advice for a truncated file.
TensorTable open_safetensors(const std::filesystem::path& path,
                             std::string_view remedy = "delete it and download it again");

}  // namespace shardlm
