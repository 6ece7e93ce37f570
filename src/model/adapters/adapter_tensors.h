// The tensors in an adapter's file, by the names that a text model has for them.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/weights/tensor_names.h"
#include "model/interleaving.h"

namespace shardlm {

class RecentTensors;

// A matrix whose elements lie at even steps in one of those tensors.
class StoredMatrix {
 public:
  // All of the tensor, with a row for each vector along its last extent. A vector is one column.
  StoredMatrix(std::string name, StoredTensor tensor, std::shared_ptr<RecentTensors> recent);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }

  StoredMatrix transposed() const;
  StoredMatrix slice_rows(Range rows) const;
  // The columns first, first + step and so on. The step divides their number.
  StoredMatrix every_column(int64_t first, int64_t step) const;

  // Its row r is this one's order(r). Nothing but slice_rows may follow.
  StoredMatrix in_order(Interleaving order) const;

  // Throws InputError for a value that is not finite.
  std::vector<float> read_rows(Range rows) const;
  std::vector<float> read() const { return read_rows({0, rows_}); }

 private:
  std::string name_;
  StoredTensor tensor_;
  std::shared_ptr<RecentTensors> recent_;
  int64_t rows_ = 0;
  int64_t columns_ = 1;
  // In elements.
  int64_t first_ = 0;
  int64_t row_step_ = 1;
  int64_t column_step_ = 1;
  // With an order, a slice starts at this one of the rows that it orders.
  Interleaving row_order_;
  int64_t first_row_ = 0;
};

// Its names lack PEFT's prefix, and any that a multimodal model adds.
class AdapterTensors {
 public:
  explicit AdapterTensors(const std::filesystem::path& folder);

  const TextModelNames& names() const { return names_; }
  // Null if there is none.
  const StoredTensor* find(std::string_view name) const;
  bool has(std::string_view name) const { return find(name) != nullptr; }

  // Throws InputError unless it is there, in that shape.
  StoredMatrix take(std::string_view name, const std::vector<int64_t>& shape);
  // These two do nothing if it is not there. A kept one is among kept(), and neither is left over.
  void keep(std::string_view name);
  void drop(std::string_view name) { used_.insert(stored_name(name)); }

  // By their names in the file, with those of a vision tower.
  const TensorTable& kept() const { return kept_; }
  // Throws InputError, with the likely cause.
  void check_none_left_over() const;

 private:
  std::string stored_name(std::string_view name) const;

  std::filesystem::path folder_;
  TensorTable table_;
  TextModelNames names_;
  std::set<std::string> used_;
  TensorTable kept_;
  std::shared_ptr<RecentTensors> recent_;
};

}  // namespace shardlm
