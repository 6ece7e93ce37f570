#include "formats/gguf/writer.h"

#include <ranges>

namespace shardlm::gguf {
namespace {

template <class Number>
void append_numbers(std::string& bytes, std::span<const Number> numbers) {
  bytes.append(reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes());
}

template <class Number>
void append_number(std::string& bytes, Number number) {
  append_numbers<Number>(bytes, {&number, 1});
}

void append_string(std::string& bytes, std::string_view text) {
  append_number<uint64_t>(bytes, text.size());
  bytes += text;
}

}  // namespace

void HeaderWriter::start_value(std::string_view key, ValueType type) {
  ++value_count_;
  append_string(values_, key);
  append_number(values_, static_cast<uint32_t>(type));
}

void HeaderWriter::start_list(std::string_view key, ValueType type, size_t count) {
  start_value(key, ValueType::list);
  append_number(values_, static_cast<uint32_t>(type));
  append_number<uint64_t>(values_, count);
}

void HeaderWriter::add_text(std::string_view key, std::string_view value) {
  start_value(key, ValueType::text);
  append_string(values_, value);
}

void HeaderWriter::add_flag(std::string_view key, bool value) {
  start_value(key, ValueType::flag);
  append_number(values_, value);
}

void HeaderWriter::add_u32(std::string_view key, int64_t value) {
  start_value(key, ValueType::u32);
  append_number(values_, static_cast<uint32_t>(value));
}

void HeaderWriter::add_i32(std::string_view key, int32_t value) {
  start_value(key, ValueType::i32);
  append_number(values_, value);
}

void HeaderWriter::add_f32(std::string_view key, double value) {
  start_value(key, ValueType::f32);
  append_number(values_, static_cast<float>(value));
}

void HeaderWriter::add_list(std::string_view key, std::span<const std::string> values) {
  start_list(key, ValueType::text, values.size());
  for (const std::string& value : values) {
    append_string(values_, value);
  }
}

void HeaderWriter::add_list(std::string_view key, std::span<const int32_t> values) {
  start_list(key, ValueType::i32, values.size());
  append_numbers(values_, values);
}

void HeaderWriter::add_list(std::string_view key, std::span<const float> values) {
  start_list(key, ValueType::f32, values.size());
  append_numbers(values_, values);
}

void HeaderWriter::add_u64s(std::string_view key, std::span<const int64_t> values) {
  start_list(key, ValueType::u64, values.size());
  append_numbers(values_, values);
}

void HeaderWriter::add_flags(std::string_view key, std::span<const uint8_t> values) {
  start_list(key, ValueType::flag, values.size());
  append_numbers(values_, values);
}

void HeaderWriter::add_tensor(std::string_view name, std::span<const int64_t> shape, Type type) {
  ++tensor_count_;
  append_string(entries_, name);
  append_number(entries_, static_cast<uint32_t>(shape.size()));
  int64_t elements = 1;
  for (const int64_t extent : std::views::reverse(shape)) {
    append_number(entries_, extent);
    elements *= extent;
  }
  append_number(entries_, static_cast<uint32_t>(type));
  append_number(entries_, data_bytes_);
  data_bytes_ += round_up(traits_of(type).row_bytes(elements), default_alignment);
}

std::string HeaderWriter::finish() const {
  constexpr uint32_t version = 3;
  std::string bytes(magic);
  append_number(bytes, version);
  append_number(bytes, tensor_count_);
  append_number(bytes, value_count_);
  bytes.append(values_).append(entries_);
  bytes.resize(round_up(std::ssize(bytes), default_alignment));
  return bytes;
}

}  // namespace shardlm::gguf
