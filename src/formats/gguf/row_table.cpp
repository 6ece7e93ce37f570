#include "formats/gguf/row_table.h"

#include <vector>

#include "formats/files/mapped_file.h"
#include "formats/gguf/blocks.h"

namespace shardlm::gguf {
namespace {

class MappedMatrix final : public RowTable {
 public:
  explicit MappedMatrix(const TensorEntry& matrix)
      : matrix_(matrix),
        map_(*matrix.file, MappedFile::Access::scattered),
        columns_(matrix.shape.back()),
        row_bytes_(traits_of(matrix.type).row_bytes(columns_)) {}

  void look_up(std::span<const Request> requests) const override {
    for (const Request& request : requests) {
      MappedFile::foresee(mapped_row(request.row));
    }
    for (const auto& [row, target] : requests) {
      if (!MappedFile::fetch(mapped_row(row))) {
        throw InputError("{}: can no longer be read. The model needs it for as long as it runs",
                         matrix_.file->path().string());
      }
      dequantize(matrix_.type, mapped_row(row).data(), {target, static_cast<size_t>(columns_)});
    }
  }

  DType dtype() const override { return traits_of(matrix_.type).element.value_or(DType::bf16); }

  // Not through the map, whose pages would all come to count as the process's memory.
  void read_rows(Range rows, std::span<std::byte> target) const override {
    if (traits_of(matrix_.type).element) return matrix_.file->read(start_of(rows.begin), target);
    std::vector<std::byte> blocks(rows.size() * row_bytes_);
    std::vector<float> values(rows.size() * columns_);
    matrix_.file->read(start_of(rows.begin), blocks);
    dequantize(matrix_.type, blocks.data(), values);
    quantize(Type::bf16, values, {}, target.data());
  }

 private:
  int64_t start_of(int64_t row) const { return matrix_.bytes.begin + (row * row_bytes_); }

  std::span<std::byte> mapped_row(int64_t row) const {
    invariant(Range{0, matrix_.shape.front()}.contains(row), "the row is the table's");
    return map_.bytes().subspan(start_of(row), row_bytes_);
  }

  TensorEntry matrix_;
  MappedFile map_;
  int64_t columns_;
  int64_t row_bytes_;
};

}  // namespace

std::unique_ptr<RowTable> map_row_table(const TensorEntry& matrix) {
  return std::make_unique<MappedMatrix>(matrix);
}

}  // namespace shardlm::gguf
