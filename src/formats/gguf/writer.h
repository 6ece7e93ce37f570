// Makes the header of a GGUF file. Each tensor's bytes follow it in the order of their entries,
// padded to default_alignment.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "formats/gguf/header.h"

namespace shardlm::gguf {

// llama.cpp holds each key to one type.
class HeaderWriter {
 public:
  void add_text(std::string_view key, std::string_view value);
  void add_flag(std::string_view key, bool value);
  void add_u32(std::string_view key, int64_t value);
  void add_i32(std::string_view key, int32_t value);
  void add_f32(std::string_view key, double value);
  void add_list(std::string_view key, std::span<const std::string> values);
  void add_list(std::string_view key, std::span<const int32_t> values);
  void add_list(std::string_view key, std::span<const float> values);
  void add_u64s(std::string_view key, std::span<const int64_t> values);
  // Each is 0 or 1.
  void add_flags(std::string_view key, std::span<const uint8_t> values);

  // The shape has the columns last.
  void add_tensor(std::string_view name, std::span<const int64_t> shape, Type type);

  // With its padding.
  std::string finish() const;

 private:
  void start_value(std::string_view key, ValueType type);
  void start_list(std::string_view key, ValueType type, size_t count);

  std::string values_;
  uint64_t value_count_ = 0;
  std::string entries_;
  uint64_t tensor_count_ = 0;
  int64_t data_bytes_ = 0;
};

}  // namespace shardlm::gguf
