// Spells safetensors files for tests.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace shardlm {

inline std::string safetensors_bytes(std::string_view header, std::string_view data) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) {
    bytes += static_cast<char>(header.size() >> shift);
  }
  return bytes.append(header).append(data);
}

struct TensorBytes {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string data;
};

inline std::string safetensors_bytes(const std::map<std::string, TensorBytes>& tensors) {
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    std::string shape;
    for (const int64_t extent : tensor.shape) {
      shape += (shape.empty() ? "" : ",") + std::to_string(extent);
    }
    header.append(",\"").append(name).append(R"(": {"dtype": ")").append(tensor.dtype);
    header.append(R"(", "shape": [)").append(shape);
    header.append(R"(], "data_offsets": [)").append(std::to_string(data.size()));
    data += tensor.data;
    header.append(",").append(std::to_string(data.size())).append("]}");
  }
  return safetensors_bytes(header + "}", data);
}

}  // namespace shardlm
