// The weight formats of experts, each as a Format of strips.h.
#pragma once

#include "device/cuda/experts/tiles.h"
#include "device/cuda/formats/coded_product.h"
#include "device/cuda/launchers.h"
#include "device/cuda/matmul/float_products.h"

namespace shardlm::gpu {

template <class FloatProduct, class TilesKernel>
struct FloatExperts {
  using Product = FloatProduct;
  using Tiles = TilesKernel;

  static Product product(const Matrix& matrix) { return {{stored_rows(matrix)}}; }

  static GPU_FUNCTION Product moved(Product product, int64_t bytes) {
    product.weights.data += bytes;
    return product;
  }

  static typename Product::Input input(const MatrixShape& shape, int64_t /*rows*/) {
    return {nullptr, static_cast<int>(shape.padded_columns()), shape.padded_columns()};
  }

  static int64_t input_bytes(const MatrixShape& shape, int64_t rows) {
    return rows * shape.padded_columns() * int64_t{sizeof(typename Product::Element)};
  }
};

template <WeightFormat format>
struct QuantizedExperts {
  using Product = QuantizedProduct<format, 1>;
  using Tiles = QuantizedTilesKernel<format>;

  static Product product(const Matrix& matrix) { return {StoredMatrix::of(matrix)}; }

  static GPU_FUNCTION Product moved(Product product, int64_t bytes) {
    product.weights.matrix.data += bytes;
    return product;
  }

  static RoundedInput input(const MatrixShape& shape, int64_t rows) {
    return RoundedInput::of(shape, rows);
  }

  static int64_t input_bytes(const MatrixShape& shape, int64_t rows) {
    return input(shape, rows).bytes();
  }
};

template <WeightFormat format>
struct CodedExperts {
  using Product = CodedProduct<format, 1>;
  using Tiles = void;

  static Product product(const Matrix& matrix) { return {CodedStrips::of(matrix)}; }

  static GPU_FUNCTION Product moved(Product product, int64_t bytes) {
    product.weights.data += bytes;
    return product;
  }

  static GroupedInput input(const MatrixShape& shape, int64_t rows) {
    return GroupedInput::of(shape, rows);
  }

  static int64_t input_bytes(const MatrixShape& shape, int64_t rows) {
    return input(shape, rows).bytes(block_count(shape));
  }
};

// Calls `visit` with the Format.
template <class Visit>
void with_expert_format(WeightFormat format, const Visit& visit) {
  switch (format) {
    case WeightFormat::f32:
      return visit(FloatExperts<F32Product, void>{});
    case WeightFormat::bf16:
      return visit(FloatExperts<Bf16Product<1>, Bf16TilesKernel>{});
    case WeightFormat::q8:
      return visit(QuantizedExperts<WeightFormat::q8>{});
    case WeightFormat::q6:
      return visit(QuantizedExperts<WeightFormat::q6>{});
    case WeightFormat::q4:
      return visit(QuantizedExperts<WeightFormat::q4>{});
    case WeightFormat::f16:
      return visit(FloatExperts<F16Product, void>{});
    default:
      return with_coded_format(format, [&](auto coded) { visit(CodedExperts<coded()>{}); });
  }
}

}  // namespace shardlm::gpu
