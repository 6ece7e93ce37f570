#include "train/log/event_file.h"

#include <fmt/format.h>
#include <algorithm>
#include <bit>
#include <charconv>
#include <chrono>
#include <string>
#include <vector>

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view name_prefix = "events.out.tfevents.";
constexpr std::string_view name_suffix = ".shardlm";

// The numbers of the fields in TensorBoard's event.proto and summary.proto.
constexpr int event_wall_time = 1;
constexpr int event_step = 2;
constexpr int event_file_version = 3;
constexpr int event_summary = 5;
constexpr int event_session_log = 7;
constexpr int session_log_status = 1;
constexpr int summary_value = 1;
constexpr int value_tag = 1;
constexpr int value_simple_value = 2;

constexpr int status_start = 1;

enum class WireType { varint = 0, eight_bytes = 1, sized = 2, four_bytes = 5 };

template <class Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) {
    bytes += static_cast<char>(number | 0x80U);
  }
  return bytes + static_cast<char>(number);
}

std::string field(int number, WireType type, std::string_view bytes) {
  std::string encoded = varint(8 * number + static_cast<int>(type));
  if (type == WireType::sized) encoded += varint(bytes.size());
  return encoded.append(bytes);
}

// The bytes, then their CRC-32C as TensorFlow masks it.
std::string with_checksum(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) {
      crc = (crc >> 1U) ^ ((crc & 1U) * 0x82F63B78U);
    }
  }
  return bytes + little_endian(std::rotr(~crc, 15) + 0xA282EAD8U);
}

double unix_time_s() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

// TensorBoard reads files in the order of their names, so the time in a name never goes back.
fs::path next_file(const fs::path& folder, bool keeps_earlier) {
  fs::create_directories(folder);
  auto time_s = static_cast<int64_t>(unix_time_s());
  for (const fs::path& path : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
    const std::string name = path.filename();
    if (!name.starts_with(name_prefix) || !name.ends_with(name_suffix)) continue;
    uint32_t earlier_s = 0;
    std::from_chars(name.data() + name_prefix.size(), name.data() + name.size(), earlier_s);
    time_s = std::max(time_s, int64_t{earlier_s} + 1);
    if (!keeps_earlier) fs::remove(path);
  }
  return folder / fmt::format("{}{:010}{}", name_prefix, time_s, name_suffix);
}

}  // namespace

EventFile::EventFile(const fs::path& folder, int64_t steps_done)
    : file_(next_file(folder, steps_done > 0), 0) {
  append_event(0, field(event_file_version, WireType::sized, "brain.Event:2"));
  const std::string start = field(session_log_status, WireType::varint, varint(status_start));
  append_event(steps_done + 1, field(event_session_log, WireType::sized, start));
}

void EventFile::append(int64_t step, std::span<const Scalar> scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    const std::string number = little_endian(static_cast<float>(value));
    summary += field(summary_value, WireType::sized,
                     field(value_tag, WireType::sized, tag) +
                         field(value_simple_value, WireType::four_bytes, number));
  }
  append_event(step, field(event_summary, WireType::sized, summary));
}

void EventFile::append_event(int64_t step, std::string_view content) {
  std::string event = field(event_wall_time, WireType::eight_bytes, little_endian(unix_time_s()));
  event += field(event_step, WireType::varint, varint(step));
  event += content;
  file_.append(with_checksum(little_endian<uint64_t>(event.size())) + with_checksum(event));
}

}  // namespace shardlm
