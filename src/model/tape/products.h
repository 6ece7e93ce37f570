// A projection in training, with its biases and adapters: its product, and the gradients of that.
#pragma once

#include <span>
#include <vector>

#include "device/arena.h"
#include "device/device.h"
#include "model/weights/projection.h"

namespace shardlm {

// Where gradients go: `values` has an element for each of the flat `weights`, in f32, or in f64 on
// the grid of device/grid.h.
struct Gradients {
  Tensor weights;
  Tensor values;
  // Otherwise each parameter's gradient is replaced, which suits only those that are used once.
  bool accumulate = false;

  bool is_on_grid() const { return values.dtype == DType::f64; }
  // None for a parameter outside `weights`, which is frozen.
  Tensor of(const Tensor& parameter) const;
  // Those of a projection's parameters that are trained.
  std::vector<Tensor> of(const Projection& projection) const;
};

// For GridMatmul. Each sequence is cut from its own start, so its segments are the same in any
// batch.
std::vector<int32_t> cut_into_segments(std::span<const int32_t> sequence_bounds, int64_t longest);

// None if it is quantized.
Tensor plain_rows_of(const Matrix& matrix);

struct ProductInput {
  Tensor rows;
  // Narrow [rows, rank_of(projection)]: the product leaves A x there, for its gradient.
  Tensor reduced;
};

struct GradientTarget {
  const Gradients& gradients;
  // Of the input's rows.
  std::span<const int32_t> segments;
};

// It gives back all the memory that it takes, and takes the same whatever is trained.
class Products {
 public:
  Products(Queue& queue, Arena& memory, DType narrow)
      : queue_(queue), memory_(memory), narrow_(narrow) {}

  static int64_t rank_of(const Projection& projection);

  // The addend is in the output's type, or none.
  void multiply(const Projection& projection, const ProductInput& input, const Tensor& addend,
                const Tensor& output);
  void differentiate(const Projection& projection, const ProductInput& input,
                     const Tensor& output_gradient, const Tensor& input_gradient,
                     const GradientTarget& target);

  // Of output = scale * input * weights^T, if the weights are trained.
  void differentiate_weights(const Tensor& weights, const Tensor& input,
                             const Tensor& output_gradient, float scale,
                             const GradientTarget& target);

 private:
  void multiply_quantized(const Tensor& input, const Matrix& matrix, const Tensor& bias,
                          const Tensor& addend, const Tensor& output);
  void pass_back(const Projection& projection, const Tensor& output_gradient,
                 const Tensor& input_gradient);
  // Copies between an input's own order of columns and its matrices'.
  void interleave(Interleaving order, const Tensor& natural, const Tensor& ordered, bool goes_back);

  Queue& queue_;
  Arena& memory_;
  DType narrow_;
};

}  // namespace shardlm
