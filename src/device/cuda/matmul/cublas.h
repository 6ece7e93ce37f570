// GEMMs through cuBLASLt, with a plan kept for each shape.
#pragma once

#include <cublasLt.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <type_traits>

#include "device/cuda/stream.h"

namespace shardlm::gpu {

// Owns a CUDA library's handle.
template <class Handle, auto destroy>
struct Destroy {
  void operator()(Handle handle) const { destroy(handle); }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle, destroy>>;

class Cublas {
 public:
  explicit Cublas(Stream& stream);

  void multiply(const Matmul& matmul);

 private:
  using Layout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;

  struct Plan {
    Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation;
    Layout left;
    Layout right;
    Layout addend;
    Layout output;
    cublasLtMatmulAlgo_t algorithm{};
  };

  static Layout layout_of(const Tensor& tensor);
  Plan make_plan(const Matmul& matmul) const;

  Stream& stream_;
  Buffer workspace_;
  Owned<cublasLtHandle_t, cublasLtDestroy> library_;
  // By sizes, strides, dtypes and options.
  std::map<std::array<int64_t, 11>, Plan> plans_;
};

}  // namespace shardlm::gpu
