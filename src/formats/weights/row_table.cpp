#include "formats/weights/row_table.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "base/error.h"
#include "formats/files/mapped_file.h"
#include "formats/weights/fp8_tensor.h"

namespace shardlm {
namespace {

class MappedTable final : public RowTable {
 public:
  MappedTable(std::vector<StoredTensor> parts, float fp8_scale)
      : stored_dtype_(parts.front().dtype),
        columns_(parts.front().shape.back()),
        row_bytes_(columns_ * (stored_dtype_ ? size_of(*stored_dtype_) : 1)),
        fp8_scale_(fp8_scale) {
    Range rows;
    for (StoredTensor& part : parts) {
      const MappedFile& file =
          files_.try_emplace(part.file.get(), *part.file, MappedFile::Access::scattered)
              .first->second;
      rows = {rows.end, rows.end + part.shape.front()};
      std::byte* data = &file.bytes()[part.bytes.begin];
      parts_.push_back({std::move(part), rows, data});
    }
  }

  void look_up(std::span<const Request> requests) const override {
    for (const Request& request : requests) {
      MappedFile::foresee(mapped_row(request.row));
    }
    for (const auto& [row, target] : requests) {
      const std::span<std::byte> stored = mapped_row(row);
      if (!MappedFile::fetch(stored)) {
        throw InputError("{}: can no longer be read. The model needs it for as long as it runs",
                         part_with(row).tensor.file->path().string());
      }
      if (stored_dtype_) {
        widen(*stored_dtype_, stored.data(), {target, static_cast<size_t>(columns_)});
      } else {
        widen_fp8(stored, fp8_scale_, target);
      }
    }
  }

  DType dtype() const override { return stored_dtype_.value_or(DType::bf16); }

  void read_rows(Range rows, std::span<std::byte> target) const override {
    if (stored_dtype_) return read_stored(rows, target);
    std::vector<std::byte> codes(rows.size() * row_bytes_);
    std::vector<float> values(codes.size());
    read_stored(rows, codes);
    widen_fp8(codes, fp8_scale_, values.data());
    for (size_t index = 0; index < values.size(); ++index) {
      const uint16_t bits = bf16_from_float(values[index]);
      std::memcpy(&target[index * sizeof(bits)], &bits, sizeof(bits));
    }
  }

 private:
  struct Part {
    StoredTensor tensor;
    Range rows;
    std::byte* data = nullptr;
  };

  const Part& part_with(int64_t row) const {
    const auto part =
        std::ranges::upper_bound(parts_, row, {}, [](const Part& each) { return each.rows.end; });
    invariant(row >= 0 && part != parts_.end(), "the row is the table's");
    return *part;
  }

  std::span<std::byte> mapped_row(int64_t row) const {
    const Part& part = part_with(row);
    return {part.data + ((row - part.rows.begin) * row_bytes_), static_cast<size_t>(row_bytes_)};
  }

  // Not through the map, whose pages would all come to count as the process's memory.
  void read_stored(Range rows, std::span<std::byte> target) const {
    for (int64_t first = rows.begin; first < rows.end;) {
      const Part& part = part_with(first);
      const int64_t count = std::min(rows.end, part.rows.end) - first;
      part.tensor.read((first - part.rows.begin) * row_bytes_,
                       target.subspan((first - rows.begin) * row_bytes_, count * row_bytes_));
      first += count;
    }
  }

  // Unset for FP8.
  std::optional<DType> stored_dtype_;
  int64_t columns_;
  int64_t row_bytes_;
  float fp8_scale_;
  std::map<const BinaryFile*, MappedFile> files_;
  std::vector<Part> parts_;
};

}  // namespace

std::unique_ptr<RowTable> map_row_table(std::vector<StoredTensor> parts, float fp8_scale) {
  return std::make_unique<MappedTable>(std::move(parts), fp8_scale);
}

}  // namespace shardlm
