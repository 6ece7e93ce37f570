// A device and its queue, with tensors set in guards that show writes outside a view. Device
// memory is touched only through the queue.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "device/device.h"
#include "unit/device/table.h"

namespace shardlm::test {

enum class Layout {
  dense,
  // A slice of columns that keeps the alignment of a dense tensor.
  padded,
  // A slice of columns at an odd offset, with an odd stride.
  odd,
};

inline Layout any_layout(Random& random) {
  return random.pick({Layout::dense, Layout::padded, Layout::odd});
}

inline DType any_narrow(Random& random) {
  return random.pick({DType::f32, DType::bf16});
}

// A Norm on the host. Absent tensors have no rows.
struct NormValues {
  NormKind kind = NormKind::none;
  float epsilon = 0;
  Values weight;
  Values bias;
};

class Rig {
 public:
  explicit Rig(std::unique_ptr<Device> device);

  Device& device() { return *device_; }
  Queue& queue() { return *queue_; }

  // Its guards are NaN, so that using one spoils the result. Default Values give "none".
  Tensor input(const Values& values, DType dtype, Layout layout);
  Norm input(const NormValues& norm, Layout layout, DType dtype = DType::f32);
  // Starts out as NaN, or as -1 for i32. Its guards are finite, so that adding to one shows.
  Tensor output(int64_t rows, int64_t columns, DType dtype, Layout layout);
  // An output that starts out with these values, or as NaN if they are default Values.
  Tensor output(const Values& previous, int64_t rows, int64_t columns, DType dtype, Layout layout);

  void write(const Tensor& target, const Values& values);
  // Takes a whole tensor from input() or output(), and fails the test if its guards changed.
  Values read(const Tensor& view);
  // A hash of all that has been read.
  size_t digest() const { return digest_; }

  // Uploads the rows as `source` elements, in uneven pieces and in any order.
  Matrix matrix(const MatrixShape& shape, const Values& rows, DType source, Random& random,
                const float* column_scales = nullptr);

  // Zeros that last until release().
  std::byte* allocate(int64_t bytes, MemoryUse use);
  void release();

 private:
  struct Frame {
    Tensor whole;
    int64_t first_column = 0;
    std::byte guard{};
  };

  Tensor framed(const Tensor& shape, Layout layout, std::byte guard);

  std::unique_ptr<Device> device_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Queue> queue_;
  // By the address of the view inside.
  std::map<const std::byte*, Frame> frames_;
  size_t digest_ = 0;
};

}  // namespace shardlm::test
