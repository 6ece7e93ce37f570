#include "model/weights/weight_cache.h"

#include <sys/stat.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <memory>
#include <span>
#include <system_error>
#include <thread>
#include <vector>

#include "base/checksum.h"
#include "base/error.h"
#include "device/cpu/thread_team.h"
#include "formats/files/binary_file.h"
#include "formats/files/contested_file.h"
#include "formats/files/durable_file.h"
#include "formats/files/file_checksum.h"
#include "formats/files/mapped_file.h"
#include "formats/json/json_file.h"
#include "formats/model_files.h"
#include "formats/weights/weight_files.h"
#include "model/adapters/lora.h"

namespace shardlm {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view file_suffix = ".weights";
constexpr int64_t piece_bytes = 2 * mebibyte;

// The file is this, and then the block of memory, which so starts on a page.
struct Header {
  std::array<char, 8> magic{'s', 'h', 'a', 'r', 'd', 'l', 'm', 'W'};
  uint64_t version = 1;
  uint64_t program = 0;
  uint64_t contents = 0;
  uint64_t cut = 0;
  // The sum of the pieces' checksums, each seeded with its offset.
  uint64_t checksum = 0;
  std::array<uint64_t, 506> padding{};
};
static_assert(sizeof(Header) == 4096);
constexpr int64_t header_bytes = sizeof(Header);

uint64_t checksum_of_text(std::string_view text) {
  return checksum_of(std::as_bytes(std::span(text)));
}

// The time of the last change of status, unlike that of the last write, cannot be set back.
std::string describe_file(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "absent;";
  return fmt::format("{} {}.{} {}.{};", status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec, status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
}

std::string describe_place(const fs::path& folder) {
  std::error_code ignored;
  return canonical(folder, ignored).string() + '\0';
}

// By the rows themselves, since shares that differ a little often give the same ones.
uint64_t identify_cut(const WeightLayout& layout) {
  std::vector<int64_t> numbers{layout.bytes};
  for (const PlacedRows& placed : layout.placements) {
    numbers.insert(numbers.end(), {placed.parameter, placed.rows.begin, placed.rows.end});
    if (const auto* rows = std::get_if<MatrixRows>(&placed.target)) {
      numbers.push_back(static_cast<int64_t>(rows->matrix.shape.format));
    }
  }
  return checksum_of(std::as_bytes(std::span(numbers)));
}

Header header_for(const WeightLayout& layout, WeightOrigin origin) {
  return {.program = identify_program(), .contents = origin.contents, .cut = identify_cut(layout)};
}

// None if `prepare(piece)`, which must not throw, is false for one of them.
template <class Prepare>
std::optional<uint64_t> sum_pieces(const CpuSettings& cpu, std::span<std::byte> memory,
                                   const Prepare& prepare, const OnProgress& on_progress,
                                   std::string_view task) {
  TaskProgress progress(on_progress, task, std::ssize(memory));
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> done_bytes = 0;
  std::atomic<uint64_t> sum = 0;
  std::atomic<bool> has_failed = false;
  ThreadTeam(cpu).for_ranges(std::ssize(memory), piece_bytes, [&](Range range) {
    const std::span<std::byte> piece = memory.subspan(range.begin, range.size());
    if (!has_failed && prepare(piece)) {
      sum += checksum_of(piece, range.begin);
    } else {
      has_failed = true;
    }
    done_bytes += range.size();
    if (std::this_thread::get_id() == caller) progress.reach(done_bytes);
  });
  return has_failed ? std::nullopt : std::optional(sum.load());
}

// Throws InputError with what is wrong with the file.
Buffer map_file(const fs::path& path, const Header& wanted, int64_t bytes, const CpuSettings& cpu,
                const OnProgress& on_progress) {
  const auto require = [&](bool holds, std::string_view fault = "is damaged") {
    if (!holds) throw InputError("{} {}", path.string(), fault);
  };
  const BinaryFile file(path);
  require(file.size_bytes() >= header_bytes);
  Header header;
  file.read(0, std::as_writable_bytes(std::span(&header, 1)));
  require(header.magic == wanted.magic);
  require(header.version == wanted.version && header.program == wanted.program,
          "is from another build of shardlm");
  require(header.contents == wanted.contents, "is from before the model's files changed");
  require(header.cut == wanted.cut, "is for another split");
  require(file.size_bytes() == header_bytes + bytes);

  // A copy would cost more than the reading: the system first zeroes the memory that takes it.
  auto mapped = std::make_shared<const MappedFile>(file);
  const std::span<std::byte> block = mapped->bytes().subspan(header_bytes);
  require(sum_pieces(cpu, block, MappedFile::fetch, on_progress, loading_task) == header.checksum);
  return {block.data(), [mapped](std::byte* /*block*/) mutable { mapped.reset(); }};
}

}  // namespace

uint64_t identify_program() {
  return checksum_of_file(BinaryFile("/proc/self/exe"));
}

WeightOrigin identify_weights(const fs::path& model_folder, bool are_random,
                              std::span<const fs::path> adapter_folders) {
  std::string place = describe_place(model_folder) + (are_random ? "random" : "stored");
  std::string contents = read_model_text(model_folder / "config.json");
  if (!are_random) {
    for (const fs::path& file : list_weight_files(model_folder)) {
      contents += describe_file(file);
    }
  }
  for (const fs::path& adapter : adapter_folders) {
    place += describe_place(adapter);
    contents += describe_file(adapter / adapter_config_name);
    contents += describe_file(adapter / adapter_weights_name);
  }
  return {checksum_of_text(place), checksum_of_text(contents)};
}

fs::path WeightCache::file_for(WeightFormat format, const Partition& partition) const {
  std::string label = settings_.label.substr(0, 64);
  const auto is_odd = [](unsigned char each) { return std::isalnum(each) == 0 && each != '.'; };
  std::ranges::replace_if(label, is_odd, '-');
  const size_t stages = partition.stage_shares.size();
  const std::string stage = stages == 1 ? "" : fmt::format("-stage{}of{}", partition.stage, stages);
  return settings_.folder / fmt::format("{}-{:016x}-{}-{}{}-rank{}of{}{}", label,
                                        settings_.origin.place, name_of(format), settings_.device,
                                        stage, partition.rank, partition.shares.size(),
                                        file_suffix);
}

Buffer WeightCache::find(const WeightLayout& layout, const Partition& partition,
                         const OnProgress& on_progress) const {
  const fs::path path = file_for(layout.format, partition);
  remove_abandoned(settings_.folder, file_suffix);
  if (std::error_code ignored; !exists(path, ignored)) return nullptr;
  try {
    return map_file(path, header_for(layout, settings_.origin), layout.bytes, settings_.cpu,
                    on_progress);
  } catch (const InputError& error) {
    settings_.on_notice(fmt::format("note: {}; packing anew", error.what()));
    return nullptr;
  }
}

void WeightCache::save(const WeightLayout& layout, const Partition& partition, std::byte* packed,
                       const OnProgress& on_progress) const {
  if (settings_.is_read_only) return;
  const fs::path path = file_for(layout.format, partition);
  Header header = header_for(layout, settings_.origin);
  const std::span memory(packed, layout.bytes);
  const auto is_ready = [](auto /*piece*/) { return true; };
  header.checksum =
      sum_pieces(settings_.cpu, memory, is_ready, on_progress, "Caching weights").value();
  try {
    create_folder_durably(settings_.folder);
    write_unless_contested(path, {std::as_bytes(std::span(&header, 1)), memory});
  } catch (const WriteError& error) {
    settings_.on_notice(fmt::format("warning: the weights are not cached: {}", error.what()));
  }
}

}  // namespace shardlm
