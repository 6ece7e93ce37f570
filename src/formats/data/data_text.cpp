#include "formats/data/data_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/integers.h"
#include "formats/bridge_call.h"
#include "formats/data/row.h"
#include "formats/files/characters.h"
#include "formats/json/json_object.h"

namespace shardlm {
namespace {

enum class Packing : uint8_t { none, gzip, zstd, parquet };

using Unpacker = std::unique_ptr<BridgeUnpacker, decltype(&bridge_unpacker_free)>;

std::filesystem::path refuse_pipe(const std::filesystem::path& path) {
  std::error_code unreadable;
  if (is_other(path, unreadable)) {
    throw InputError("{}: is a pipe or a device, but rows are read many times. Save it as a file",
                     path.string());
  }
  return path;
}

Packing packing_of(const BinaryFile& file) {
  const std::string start = file.read_text(0, 5);
  if (start.starts_with("\x1F\x8B")) return Packing::gzip;
  // pzstd starts with a frame that is to be skipped.
  if (start.starts_with("\x28\xB5\x2F\xFD") || start.starts_with("\x50\x2A\x4D\x18")) {
    return Packing::zstd;
  }
  return start == "PAR1\x15" ? Packing::parquet : Packing::none;
}

std::string failure_of(Packing packing) {
  constexpr std::array<std::string_view, 4> names{"text", "gzip", "zstd", "Parquet"};
  return fmt::format("cannot be read as {}, and may be damaged or incomplete",
                     names.at(static_cast<size_t>(packing)));
}

// Others, such as embeddings, may be far larger.
Json columns_to_read(const BinaryFile& file, const ColumnChoices& choices) {
  const std::string name = file.path();
  const std::vector<std::string> all = Json::parse(
      take_output(bridge_parquet_columns(file.descriptor()), name, failure_of(Packing::parquet)));
  std::vector<std::string> theirs;
  std::vector<std::string> ours;
  for (const std::string& column : all) {
    const std::string read_as(choices.read_as(column_name(column)));
    if (!has_meaning(read_as)) continue;
    if (std::ranges::count(theirs, column) > 0) {
      throw InputError(R"({}: two columns are named "{}"; rename one)", name, printable(column));
    }
    theirs.push_back(column);
    ours.push_back(read_as);
  }
  if (!names_a_kind_of_row(ours)) {
    throw InputError("{}: needs the columns {}, but it has: {}. {}", name, kinds_of_row,
                     printable(fmt::to_string(fmt::join(all, ", "))), other_names_advice);
  }
  return theirs;
}

Unpacker open_unpacker(const BinaryFile& file, Packing packing, const ColumnChoices& choices) {
  BridgeUnpacker* unpacker = nullptr;
  const auto open = [&] {
    if (packing == Packing::gzip) return bridge_gzip_new(file.descriptor(), &unpacker);
    if (packing == Packing::zstd) return bridge_zstd_new(file.descriptor(), &unpacker);
    const std::string columns = columns_to_read(file, choices).dump();
    return bridge_parquet_new(file.descriptor(), bridge_text(columns), &unpacker);
  };
  take_output(open(), file.path().string(), failure_of(packing));
  return {unpacker, bridge_unpacker_free};
}

}  // namespace

bool is_packed(const std::filesystem::path& file) {
  return packing_of(BinaryFile(refuse_pipe(file))) != Packing::none;
}

std::string data_extension(const std::filesystem::path& file) {
  constexpr std::array<std::string_view, 6> compressions{".gz",   ".gzip", ".zst",
                                                         ".zstd", ".xz",   ".bz2"};
  const std::filesystem::path name = lower_case(file.filename().string());
  const bool is_compressed = std::ranges::count(compressions, name.extension().string()) > 0;
  return (is_compressed ? name.stem() : name).extension();
}

void refuse_other_formats(const std::filesystem::path& path, std::string_view start) {
  using namespace std::string_view_literals;
  struct Format {
    std::string_view magic;
    std::string_view advice;
  };
  constexpr std::string_view utf16 = "UTF-16 text; save it as UTF-8";
  constexpr std::string_view arrow = "an Arrow file; export it as Parquet or JSON Lines";
  constexpr std::string_view packed_twice = "packed twice; unpack it once";
  constexpr std::array formats{
      Format{"\xFF\xFE", utf16},
      Format{"\xFE\xFF", utf16},
      Format{"\x1F\x8B", packed_twice},
      Format{"\x28\xB5\x2F\xFD", packed_twice},
      Format{"PAR1\x15", packed_twice},
      Format{"BZh91AY&SY", "compressed with bzip2; unpack it first"},
      Format{"\xFD\x37zXZ", "compressed with xz; unpack it first"},
      Format{"PK\x03\x04", "a ZIP archive or an office file; unpack it, or save it as CSV or text"},
      Format{"ARROW1\0"sv, arrow},
      Format{"\xFF\xFF\xFF\xFF", arrow},
      Format{"%PDF-", "a PDF file; save its text as UTF-8"},
      Format{"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"},
  };
  for (const auto& [magic, advice] : formats) {
    if (start.starts_with(magic)) throw InputError("{}: is {}", path.string(), advice);
  }
  constexpr size_t tar_magic_offset = 257;
  if (start.find('\0') < tar_magic_offset && start.find("ustar") == tar_magic_offset) {
    throw InputError("{}: is a tar archive; unpack it, and name its folder", path.string());
  }
  if (start.substr(0, 256).find('\0') != std::string_view::npos) {
    throw InputError("{}: is binary or UTF-16; save it as JSON Lines, CSV or text, in UTF-8",
                     path.string());
  }
}

DataText::DataText(std::filesystem::path path, const ColumnChoices& choices,
                   const Unpacking& unpacking)
    : path_(std::move(path)), file_(std::in_place, refuse_pipe(path_)) {
  const Packing packing = packing_of(*file_);
  if (packing == Packing::none) {
    size_bytes_ = file_->size_bytes();
    return;
  }
  is_parquet_ = packing == Packing::parquet;
  const Unpacker unpacker = open_unpacker(*file_, packing, choices);
  spool_ = unpacking.spool ? unpacking.spool : std::make_shared<Spool>();
  spool_offset_ = spool_->size_bytes();
  const std::string failure = failure_of(packing);
  std::string unwritten;
  for (int64_t count = 1;; ++count) {
    const std::string piece =
        take_output(bridge_unpacker_next(unpacker.get()),
                    is_parquet_ ? name_of_line(count) : path_.string(), failure);
    unwritten += piece;
    if (!piece.empty() && std::ssize(unwritten) < mebibyte / 4) continue;
    spool_->append(unwritten);
    size_bytes_ += std::ssize(unwritten);
    unwritten.clear();
    if (piece.empty()) break;
    if (unpacking.on_progress) unpacking.on_progress(path_, size_bytes_);
  }
  // A folder may have more shards than a process can hold open.
  file_.reset();
}

std::string DataText::read_text(int64_t offset, size_t count) const {
  if (file_) return file_->read_text(offset, count);
  std::string text(std::min<size_t>(count, size_bytes_ - offset), '\0');
  spool_->read(spool_offset_ + offset, std::as_writable_bytes(std::span(text)));
  return text;
}

std::string DataText::name_of_line(int64_t line) const {
  return fmt::format("{}{}{}", path_.string(), is_parquet_ ? ", row " : ":", line);
}

}  // namespace shardlm
