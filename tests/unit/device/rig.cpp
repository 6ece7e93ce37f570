#include "unit/device/rig.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string_view>
#include <utility>

namespace shardlm::test {
namespace {

// Repeated, this byte is NaN in each floating-point type, and -1 in i32.
constexpr std::byte poison{0xFF};
constexpr std::byte finite_guard{0x3E};

// A strided tensor on the host. Spoiling it after an upload exposes one that reads too late.
class Staging {
 public:
  Staging(const Values& values, DType dtype, int64_t gap)
      : bytes_(values.rows * (values.columns + gap) * size_of(dtype), poison),
        tensor_{bytes_.data(), dtype, values.rows, values.columns, values.columns + gap} {
    const int64_t element_bytes = size_of(dtype);
    for (int64_t row = 0; row < values.rows; ++row) {
      const double* source = values[row];
      std::byte* target = tensor_.row(row);
      for (int64_t column = 0; column < values.columns; ++column) {
        encode(source[column], dtype, target + (column * element_bytes));
      }
    }
  }

  const Tensor& tensor() const { return tensor_; }
  void spoil() { std::ranges::fill(bytes_, poison); }

 private:
  std::vector<std::byte> bytes_;
  Tensor tensor_;
};

}  // namespace

Rig::Rig(std::unique_ptr<Device> device)
    : device_(std::move(device)), queue_(device_->create_queue()) {}

Tensor Rig::framed(const Tensor& shape, Layout layout, std::byte guard) {
  int64_t first_column = 0;
  int64_t stride = shape.columns;
  if (layout == Layout::padded) {
    first_column = 32;
    stride = round_up(shape.columns, 32) + 64;
  } else if (layout == Layout::odd) {
    first_column = 3;
    stride = round_up(shape.columns, 2) + 5;
  }
  // One row of guards follows the view.
  Tensor host = Tensor::dense(nullptr, shape.dtype, shape.rows + 1, stride);
  const int64_t size = std::max<int64_t>(host.rows * host.row_bytes(), 1);
  std::vector<std::byte> bytes(size, guard);
  host.data = bytes.data();

  const Range columns{first_column, first_column + shape.columns};
  for (int64_t row = 0; row < shape.rows; ++row) {
    std::fill_n(host.slice_columns(columns).row(row), shape.row_bytes(), poison);
  }
  Tensor whole = host;
  whole.data = allocate(size, MemoryUse::sparse);
  queue_->upload(host, whole);

  const Tensor view = whole.slice_rows({0, shape.rows}).slice_columns(columns);
  frames_[view.data] = {whole, first_column, guard};
  return view;
}

Tensor Rig::input(const Values& values, DType dtype, Layout layout) {
  if (values.rows == 0 && values.columns == 0) return {};
  const Tensor shape = Tensor::dense(nullptr, dtype, values.rows, values.columns);
  const Tensor view = framed(shape, layout, poison);
  write(view, values);
  return view;
}

Norm Rig::input(const NormValues& norm, Layout layout, DType dtype) {
  return {.kind = norm.kind,
          .epsilon = norm.epsilon,
          .weight = input(norm.weight, dtype, layout),
          .bias = input(norm.bias, dtype, layout)};
}

Tensor Rig::output(int64_t rows, int64_t columns, DType dtype, Layout layout) {
  return framed(Tensor::dense(nullptr, dtype, rows, columns), layout, finite_guard);
}

Tensor Rig::output(const Values& previous, int64_t rows, int64_t columns, DType dtype,
                   Layout layout) {
  const Tensor view = output(rows, columns, dtype, layout);
  if (previous.rows > 0) write(view, previous);
  return view;
}

void Rig::write(const Tensor& target, const Values& values) {
  Staging staging(values, target.dtype, 0);
  queue_->upload(staging.tensor(), target);
  staging.spoil();
}

Values Rig::read(const Tensor& view) {
  const Frame& frame = frames_.at(view.data);
  Tensor host = frame.whole;
  std::vector<std::byte> bytes(host.rows * host.row_bytes());
  host.data = bytes.data();
  queue_->download(frame.whole, host);
  queue_->sync();
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  digest_ = (digest_ * 31) + std::hash<std::string_view>()(text);

  const Tensor inside = host.slice_columns({frame.first_column, frame.first_column + view.columns});
  const int64_t element_bytes = size_of(view.dtype);
  Values values(view.rows, view.columns);
  for (int64_t row = 0; row < view.rows; ++row) {
    std::byte* source = inside.row(row);
    double* target = values[row];
    for (int64_t column = 0; column < view.columns; ++column) {
      target[column] = decode(source + (column * element_bytes), view.dtype);
    }
    std::fill_n(source, view.row_bytes(), frame.guard);
  }
  const bool guards_are_intact = bytes == std::vector<std::byte>(bytes.size(), frame.guard);
  EXPECT_TRUE(guards_are_intact) << "around a view of " << view.rows << " x " << view.columns
                                 << " with stride " << view.stride;
  return values;
}

Matrix Rig::matrix(const MatrixShape& shape, const Values& rows, DType source, Random& random,
                   const float* column_scales) {
  const Matrix target{shape, allocate(std::max<int64_t>(shape.bytes(), 1), MemoryUse::dense),
                      column_scales};
  const std::vector<Range> pieces = random.pieces(rows.rows, (rows.rows / 2) + 1);
  for (const int64_t index : random.permutation(std::ssize(pieces))) {
    Staging staging(rows.slice_rows(pieces[index]), source, random.pick({0, 3}));
    queue_->upload_rows(staging.tensor(), target, pieces[index].begin);
    staging.spoil();
  }
  return target;
}

std::byte* Rig::allocate(int64_t bytes, MemoryUse use) {
  return buffers_.emplace_back(device_->allocate(bytes, use)).get();
}

void Rig::release() {
  queue_->sync();
  frames_.clear();
  buffers_.clear();
}

}  // namespace shardlm::test
