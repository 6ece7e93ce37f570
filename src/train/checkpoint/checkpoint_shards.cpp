#include "train/checkpoint/checkpoint_shards.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <system_error>
#include <utility>

#include "base/checksum.h"
#include "base/error.h"
#include "formats/json/json_object.h"
#include "formats/weights/safetensors.h"
#include "formats/weights/safetensors_writer.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr int64_t element_bytes = sizeof(float);
// Checksums are taken piece by piece, so this is part of the format.
constexpr int64_t shard_piece_elements = mebibyte;
constexpr std::string_view shard_prefix = "rank-";

uint64_t checksum_of_name(std::string_view name) {
  return checksum_of(std::as_bytes(std::span(name)));
}

// Takes ":NUMBER" off the end of `name`.
std::optional<int64_t> take_number(std::string_view& name) {
  const size_t colon = name.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  int64_t number = 0;
  const auto [end, error] = std::from_chars(name.begin() + colon + 1, name.end(), number);
  if (error != std::errc() || end != name.end() || number < 0) return std::nullopt;
  name = name.substr(0, colon);
  return number;
}

// The reader gives the remedy only for a file that is truncated.
TensorTable open_shard(const fs::path& path, std::string_view remedy) {
  try {
    return open_safetensors(path, remedy);
  } catch (const InputError& error) {
    if (std::string_view(error.what()).ends_with(remedy)) throw;
    throw InputError("{}; {}", error.what(), remedy);
  }
}

}  // namespace

std::string shard_name(int rank) {
  return fmt::format("{}{}.safetensors", shard_prefix, rank);
}

bool is_shard_name(std::string_view name) {
  if (!name.starts_with(shard_prefix)) return false;
  int rank = 0;
  std::from_chars(name.begin() + shard_prefix.size(), name.end(), rank);
  return name == shard_name(rank);
}

uint64_t write_shard(const fs::path& folder, int rank, Queue& queue,
                     std::span<const StateSlice> slices) {
  std::vector<TensorHeader> headers;
  for (const StateSlice& slice : slices) {
    if (slice.elements.empty()) continue;
    invariant(slice.values.dtype == DType::f32 && slice.values.rows == 1 &&
                  slice.values.columns == slice.elements.size(),
              "a slice's values are one row of f32");
    headers.push_back(
        {.name = fmt::format("{}:{}:{}", slice.name, slice.elements.begin, slice.total_elements),
         .shape = {slice.elements.size()}});
  }

  DurableFile file(folder / shard_name(rank));
  SafetensorsWriter writer(file, headers);
  std::vector<float> piece(shard_piece_elements);
  uint64_t sum = 0;
  auto header = headers.begin();
  for (const StateSlice& slice : slices) {
    if (slice.elements.empty()) continue;
    uint64_t checksum = checksum_of_name((header++)->name);
    for (int64_t first = 0; first < slice.elements.size(); first += shard_piece_elements) {
      const int64_t count = std::min(shard_piece_elements, slice.elements.size() - first);
      queue.download(slice.values.slice_columns({first, first + count}),
                     Tensor::dense(piece.data(), DType::f32, 1, count));
      queue.sync();
      const auto bytes = std::as_bytes(std::span(piece).first(count));
      checksum = checksum_of(bytes, checksum);
      writer.write(bytes);
    }
    sum += checksum;
  }
  writer.finish();
  file.publish();
  return sum;
}

uint64_t checksum_of_shard(const fs::path& file) {
  std::vector<std::byte> piece(shard_piece_elements * element_bytes);
  uint64_t sum = 0;
  for (const auto& [name, stored] : open_safetensors(file)) {
    uint64_t checksum = checksum_of_name(name);
    for (int64_t first = 0; first < stored.bytes.size(); first += std::ssize(piece)) {
      const auto bytes =
          std::span(piece).first(std::min(std::ssize(piece), stored.bytes.size() - first));
      stored.read(first, bytes);
      checksum = checksum_of(bytes, checksum);
    }
    sum += checksum;
  }
  return sum;
}

ShardIndex::ShardIndex(fs::path folder, int ranks, std::string_view remedy)
    : folder_(std::move(folder)) {
  for (int rank = 0; rank < ranks; ++rank) {
    add_shard(rank, remedy);
  }
  for (auto& [name, tensor] : tensors_) {
    std::ranges::sort(tensor.pieces, {}, [](const Piece& piece) { return piece.elements.begin; });
    int64_t covered = 0;
    bool is_tiled = true;
    for (const Piece& piece : tensor.pieces) {
      is_tiled = is_tiled && piece.elements.begin == covered;
      covered = piece.elements.end;
    }
    if (!is_tiled || covered != tensor.total_elements) {
      throw InputError("{}: the ranks' files do not hold each element of {} exactly once; {}",
                       folder_.string(), printable(name), remedy);
    }
  }
}

void ShardIndex::add_shard(int rank, std::string_view remedy) {
  const fs::path path = folder_ / shard_name(rank);
  std::error_code unreadable;
  if (!exists(path, unreadable) && !unreadable) {
    throw InputError("{}: is missing; {}", path.string(), remedy);
  }
  for (const auto& [stored_name, stored] : open_shard(path, remedy)) {
    std::string_view name = stored_name;
    const std::optional<int64_t> total = take_number(name);
    const std::optional<int64_t> first = take_number(name);
    const int64_t count = stored.bytes.size() / element_bytes;
    Pieces& tensor =
        tensors_.try_emplace(std::string(name), Pieces{total.value_or(0)}).first->second;
    if (!first || total != tensor.total_elements || count > *total - *first ||
        stored.dtype != DType::f32) {
      throw InputError("{}: is damaged: {} is not a slice of this checkpoint; {}", path.string(),
                       printable(stored_name), remedy);
    }
    tensor.pieces.push_back({{*first, *first + count}, rank, stored.bytes.begin});
  }
}

void ShardIndex::read(const std::string& name, int64_t total_elements, int64_t first_element,
                      std::span<float> target) const {
  constexpr std::string_view cause = "it was saved for another model, or with other settings";
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw InputError("{}: has no {}; {}", folder_.string(), name, cause);
  }
  const Pieces& tensor = found->second;
  if (tensor.total_elements != total_elements) {
    throw InputError("{}: {} has {} elements, not {}; {}", folder_.string(), name,
                     tensor.total_elements, total_elements, cause);
  }
  invariant(first_element >= 0 && first_element + std::ssize(target) <= total_elements,
            "a read stays inside its tensor");

  auto piece = std::ranges::upper_bound(tensor.pieces, first_element, {},
                                        [](const Piece& each) { return each.elements.end; });
  for (; !target.empty(); ++piece) {
    const int64_t count = std::min(std::ssize(target), piece->elements.end - first_element);
    const int64_t skipped_bytes = (first_element - piece->elements.begin) * element_bytes;
    BinaryFile(folder_ / shard_name(piece->rank))
        .read(piece->offset_bytes + skipped_bytes, std::as_writable_bytes(target.first(count)));
    target = target.subspan(count);
    first_element += count;
  }
}

}  // namespace shardlm
