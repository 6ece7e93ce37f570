// The tests' own numbers: tables on the host, estimates with error bounds, and seeded choices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <random>
#include <vector>

#include "base/dtype.h"
#include "base/integers.h"

namespace shardlm::test {

template <class Cell>
struct Table {
  int64_t rows = 0;
  int64_t columns = 0;
  std::vector<Cell> cells;

  Table() = default;
  Table(int64_t row_count, int64_t column_count, Cell fill = {})
      : rows(row_count), columns(column_count), cells(row_count * column_count, fill) {}

  Cell* operator[](int64_t row) { return cells.data() + (row * columns); }
  const Cell* operator[](int64_t row) const { return cells.data() + (row * columns); }

  Table slice(Range row_range, Range column_range) const {
    Table part(row_range.size(), column_range.size());
    for (int64_t row = 0; row < part.rows; ++row) {
      std::copy_n((*this)[row_range.begin + row] + column_range.begin, part.columns, part[row]);
    }
    return part;
  }
  Table slice_rows(Range range) const { return slice(range, {0, columns}); }
  Table slice_columns(Range range) const { return slice({0, rows}, range); }

  void paste(const Table& part, int64_t first_row, int64_t first_column) {
    for (int64_t row = 0; row < part.rows; ++row) {
      std::copy_n(part[row], part.columns, (*this)[first_row + row] + first_column);
    }
  }

  void append_rows(const Table& part) {
    rows += part.rows;
    columns = part.columns;
    cells.insert(cells.end(), part.cells.begin(), part.cells.end());
  }
};

// A double holds every element type exactly.
using Values = Table<double>;

// A right answer lies within `error` of `value`.
struct Estimate {
  double value = 0;
  double error = 0;
};

using Estimates = Table<Estimate>;

// What f32 arithmetic may lose, as a share of the sum of the terms' magnitudes.
constexpr double f32_error = 1e-5;
// The most that rounding to bf16 changes a value, as a share of it.
constexpr double bf16_error = 0x1p-8;

// To nearest, except that f16, which is only ever an input, rounds toward zero.
void encode(double value, DType dtype, std::byte* element);
double decode(const std::byte* element, DType dtype);
Values rounded(Values values, DType dtype);

// Covers the bf16 roundings of all that the estimate covers. Mostly that is a single value.
Estimate rounded_to_bf16(Estimate estimate);

Values row_of(const std::vector<int64_t>& integers);

// Avoids the standard distributions, so that a seed means the same case with every library.
class Random {
 public:
  explicit Random(uint32_t seed) : engine_(seed) {}

  // Both ends are included.
  int64_t between(int64_t low, int64_t high);
  double real(double low, double high);
  bool coin() { return between(0, 1) == 1; }

  template <class Choice>
  Choice pick(std::initializer_list<Choice> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

  // f32 values of either sign, from scale / 2 to scale in size, so that every term of a sum counts.
  Values values(int64_t rows, int64_t columns, double scale = 1);
  std::vector<int64_t> permutation(int64_t size);
  // Uneven ranges that cover 0 to `size` in order.
  std::vector<Range> pieces(int64_t size, int64_t longest);

 private:
  std::mt19937 engine_;
};

// At or next to a width that vectors and tiles have, or anything else.
int64_t awkward_size(int64_t most, Random& random);

}  // namespace shardlm::test
