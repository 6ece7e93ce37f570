// Writes a safetensors file as a stream, so that no tensor has to be in memory whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "formats/files/durable_file.h"

namespace shardlm {

struct TensorHeader {
  std::string name;
  DType dtype = DType::f32;
  std::vector<int64_t> shape;

  int64_t size_bytes() const;
};

// At most what a tensor of that name adds to a file's header.
constexpr int64_t header_entry_bytes(std::string_view name) {
  return std::ssize(name) + 112;
}

class SafetensorsWriter {
 public:
  SafetensorsWriter(DurableFile& file, std::span<const TensorHeader> tensors);

  // The tensors' bytes in their order, in pieces of any size.
  void write(std::span<const std::byte> bytes);

  // Finishes the file, which must have every byte by now. Publishing it is left to the caller.
  void finish();

 private:
  DurableFile& file_;
  int64_t missing_bytes_ = 0;
};

}  // namespace shardlm
