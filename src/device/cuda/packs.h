// Kernels that move a few neighbouring elements with each instruction where their tensors'
// alignment allows it, and one at a time where it does not.
#pragma once

#include <initializer_list>

#include "device/cuda/common.h"

namespace shardlm::gpu {

template <int width>
struct Pack : std::array<float, width> {};

template <int width>
GPU_FUNCTION void add(Pack<width>& sums, const Pack<width>& values) {
  GPU_UNROLL
  for (int index = 0; index < width; ++index) {
    sums[index] += values[index];
  }
}

template <int width>
GPU_FUNCTION Pack<width> product(Pack<width> values, const Pack<width>& factors) {
  GPU_UNROLL
  for (int index = 0; index < width; ++index) {
    values[index] *= factors[index];
  }
  return values;
}

template <int width>
GPU_FUNCTION float total(const Pack<width>& values) {
  float sum = values[0];
  GPU_UNROLL
  for (int index = 1; index < width; ++index) {
    sum += values[index];
  }
  return sum;
}

// How `width` Elements lie in a row: 1, or an even number.
template <class StoredElement, int pack_width>
struct Packing {
  using Element = StoredElement;
  static constexpr int width = pack_width;

  static GPU_FUNCTION Pack<width> read(const Tensor& tensor, int64_t row, int64_t column) {
    const Element* source = row_of<Element>(tensor, row) + column;
    Pack<width> values;
    if constexpr (width == 1) {
      values[0] = load(source);
    } else {
      const Words words = *reinterpret_cast<const Words*>(source);
      GPU_UNROLL
      for (int index = 0; index < width; ++index) {
        if constexpr (is_f32) {
          values[index] = float_from_bits(words[index]);
        } else {
          const uint32_t pair = words[index / 2];
          values[index] = index % 2 == 0 ? first_of(pair) : second_of(pair);
        }
      }
    }
    return values;
  }

  static GPU_FUNCTION void write(const Tensor& tensor, int64_t row, int64_t column,
                                 const Pack<width>& values) {
    Element* target = row_of<Element>(tensor, row) + column;
    if constexpr (width == 1) {
      store(target, values[0]);
    } else {
      Words words;
      GPU_UNROLL
      for (int index = 0; index < word_count; ++index) {
        if constexpr (is_f32) {
          words[index] = bits_of(values[index]);
        } else {
          words[index] = bf16_pair(values[2 * index], values[(2 * index) + 1]);
        }
      }
      *reinterpret_cast<Words*>(target) = words;
    }
  }

  // Writes the values, or with `accumulate` adds them.
  static GPU_FUNCTION void merge(const Tensor& tensor, int64_t row, int64_t column,
                                 Pack<width> values, bool accumulate) {
    if (accumulate) add(values, read(tensor, row, column));
    write(tensor, row, column, values);
  }

 private:
  static constexpr bool is_f32 = sizeof(Element) == sizeof(float);
  static constexpr int word_count = is_f32 ? width : (width + 1) / 2;
  using Words = Vector<uint32_t, word_count>;
};

// Calls `visit` with an element of the dtype, which is f32 or bf16.
template <class Visit>
void with_element(DType dtype, Visit visit) {
  if (dtype == DType::f32) {
    visit(float{});
  } else {
    visit(Bf16{});
  }
}

inline bool hold_packs(int width, std::initializer_list<Tensor> tensors) {
  return std::all_of(tensors.begin(), tensors.end(), [width](const Tensor& tensor) {
    // One row's stride is never used.
    const Tensor used = tensor.rows > 1
                            ? tensor
                            : Tensor::dense(tensor.data, tensor.dtype, tensor.rows, tensor.columns);
    return is_aligned(used, width * size_of(tensor.dtype));
  });
}

// Calls `visit` with the dtype's Packing: of `width` if `is_packed`, and otherwise of 1.
template <int width, class Visit>
void with_packing(DType dtype, bool is_packed, Visit visit) {
  with_element(dtype, [&]<class Element>(Element) {
    if (is_packed) {
      visit(Packing<Element, width>{});
    } else {
      visit(Packing<Element, 1>{});
    }
  });
}

// A thread for each pack of each row, which calls the body with the pack's row and first column.
template <class Body>
struct EachPackKernel {
  static constexpr int max_threads = 256;
  static constexpr int min_resident_blocks = 1;

  Body body;
  int64_t rows;
  int64_t row_packs;

  GPU_FUNCTION void operator()() const {
    begin_kernel();
    const int64_t pack = (int64_t{block_index().x} * max_threads) + thread_index();
    const int64_t row = pack / row_packs;
    if (row < rows) body(row, (pack - (row * row_packs)) * Body::width);
  }
};

template <class Body>
void for_each_pack(Stream& stream, int64_t rows, int64_t columns, const Body& body) {
  using Kernel = EachPackKernel<Body>;
  const int64_t row_packs = columns / Body::width;
  if (rows * row_packs == 0) return;
  launch(stream,
         {.x = divide_up(rows * row_packs, Kernel::max_threads), .threads = Kernel::max_threads},
         Kernel{body, rows, row_packs});
}

}  // namespace shardlm::gpu
