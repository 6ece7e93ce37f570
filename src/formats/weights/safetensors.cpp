#include "formats/weights/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string_view>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

constexpr int64_t length_bytes = 8;
// The format's own limit.
constexpr int64_t max_header_bytes = 100'000'000;
// Keeps sums of offsets from overflowing.
constexpr int64_t max_offset = int64_t{1} << 62;

struct ElementType {
  std::string_view name;
  int64_t bits = 0;
  std::optional<DType> dtype;
};

// All of the format's types, since a file may hold tensors that are never read.
constexpr auto element_types = std::to_array<ElementType>({
    {"F32", 32, DType::f32},
    {"F16", 16, DType::f16},
    {"BF16", 16, DType::bf16},
    {"F64", 64},
    {"C64", 64},
    {"F8_E4M3", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2", 8},
    {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
    {"BOOL", 8},
    {"I8", 8},
    {"U8", 8},
    {"I16", 16},
    {"U16", 16},
    {"I32", 32},
    {"U32", 32},
    {"I64", 64},
    {"U64", 64},
});

InputError truncated(const BinaryFile& file, int64_t needed_bytes, std::string_view remedy) {
  return InputError("{}: is truncated: it has {} bytes and needs at least {}; {}",
                    file.path().string(), file.size_bytes(), needed_bytes, remedy);
}

// Explains the first bytes of a file whose header length is past the limit.
std::string describe_other_format(std::string_view start) {
  if (start.starts_with("version https://git-lfs")) {
    return "is a Git LFS pointer, not the weights; run `git lfs pull` in its folder";
  }
  if (start.starts_with("GGUF")) return "is a GGUF file, not a safetensors file";
  if (start.starts_with("PK\x03\x04")) return "is a PyTorch or zip archive, not a safetensors file";
  if (start.starts_with('<')) return "is a web page, not the weights; download it again";
  return fmt::format("is not a safetensors file: its header would be past the limit of {} bytes",
                     max_header_bytes);
}

std::string read_header(const BinaryFile& file, std::string_view remedy) {
  if (file.size_bytes() < length_bytes) throw truncated(file, length_bytes, remedy);
  const std::string start = file.read_text(0, 32);
  int64_t header_bytes = 0;
  std::memcpy(&header_bytes, start.data(), length_bytes);
  if (header_bytes < 0 || header_bytes > max_header_bytes) {
    throw InputError("{}: {}", file.path().string(), describe_other_format(start));
  }
  if (length_bytes + header_bytes > file.size_bytes()) {
    throw truncated(file, length_bytes + header_bytes, remedy);
  }
  return file.read_text(length_bytes, header_bytes);
}

int64_t size_in_bytes(const JsonObject& entry, std::span<const int64_t> shape,
                      int64_t element_bits) {
  int64_t bits = element_bits;
  for (const int64_t extent : shape) {
    if (extent < 0) entry.refuse("shape", "no extent can be negative");
    if (__builtin_mul_overflow(bits, extent, &bits)) entry.refuse("shape", "that size overflows");
  }
  if (bits % 8 != 0) entry.refuse("shape", "that is not a whole number of bytes");
  return bits / 8;
}

StoredTensor read_entry(const JsonObject& entry, int64_t data_start) {
  StoredTensor tensor;
  tensor.dtype_name = entry.get<std::string>("dtype");
  const auto* type = std::ranges::find(element_types, tensor.dtype_name, &ElementType::name);
  if (type == element_types.end()) entry.refuse("dtype", "safetensors has no such type");
  tensor.dtype = type->dtype;
  tensor.shape = entry.get<std::vector<int64_t>>("shape");

  const auto offsets = entry.get<std::vector<int64_t>>("data_offsets");
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] || offsets[1] > max_offset) {
    entry.refuse("data_offsets", "must be a start and an end within the file");
  }
  tensor.bytes = {data_start + offsets[0], data_start + offsets[1]};
  const int64_t needed_bytes = size_in_bytes(entry, tensor.shape, type->bits);
  if (tensor.bytes.size() != needed_bytes) {
    entry.refuse("data_offsets", fmt::format("its shape and dtype take {} bytes", needed_bytes));
  }
  return tensor;
}

void check_coverage(const BinaryFile& file, const TensorTable& tensors, int64_t data_start,
                    std::string_view remedy) {
  std::vector<std::tuple<int64_t, int64_t, std::string_view>> extents;
  for (const auto& [name, tensor] : tensors) {
    extents.emplace_back(tensor.bytes.begin, tensor.bytes.end, name);
  }
  std::ranges::sort(extents);

  int64_t covered = data_start;
  for (const auto& [begin, end, name] : extents) {
    if (begin != covered) {
      throw InputError("{}: is damaged: tensor {} {}", file.path().string(), printable(name),
                       begin < covered ? "overlaps another" : "has a gap before it");
    }
    covered = end;
  }
  if (covered > file.size_bytes()) throw truncated(file, covered, remedy);
  if (covered < file.size_bytes()) {
    throw InputError("{}: is damaged: {} bytes follow the last tensor", file.path().string(),
                     file.size_bytes() - covered);
  }
}

}  // namespace

void StoredTensor::read(int64_t offset_bytes, std::span<std::byte> target) const {
  invariant(offset_bytes >= 0 && offset_bytes + std::ssize(target) <= bytes.size(),
            "a read stays inside its tensor");
  file->read(bytes.begin + offset_bytes, target);
}

TensorTable open_safetensors(const std::filesystem::path& path, std::string_view remedy) {
  const auto file = std::make_shared<const BinaryFile>(path);
  const std::string text = read_header(*file, remedy);
  const int64_t data_start = length_bytes + std::ssize(text);
  const auto header = JsonObject::parse(text, path.string() + " (header)", DuplicateKeys::refuse);

  TensorTable tensors;
  for (auto& [name, entry] : header.members<JsonObject>()) {
    if (name == "__metadata__") {
      // Nothing here needs them, but the format allows only strings.
      entry.members<std::string>();
      continue;
    }
    StoredTensor tensor = read_entry(entry, data_start);
    tensor.file = file;
    tensors.emplace(std::move(name), std::move(tensor));
  }
  check_coverage(*file, tensors, data_start, remedy);
  return tensors;
}

}  // namespace shardlm
