#include "device/cuda/cublas.h"

#include <fmt/format.h>

#include <stdexcept>

#include "device/cuda/status.h"

namespace shardlm::gpu {
namespace {

// What NVIDIA recommends for Hopper, and enough for the others.
constexpr size_t workspace_bytes = 32 * mebibyte;

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) gpu::check(cudaErrorMemoryAllocation, doing);
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(
        fmt::format("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status)));
  }
}

}  // namespace

Cublas::Cublas(Stream& stream) : stream_(stream), workspace_(stream.allocate(workspace_bytes)) {
  cublasLtHandle_t library = nullptr;
  check(cublasLtCreate(&library), "starting");
  library_.reset(library);

  // This compute type never rounds f32 operands to TF32.
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "starting");
  operation_.reset(operation);
  const cublasOperation_t transpose = CUBLAS_OP_T;
  check(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose,
                                       sizeof transpose),
        "starting");
}

// cuBLAS stores matrices by columns, so it sees each of our tensors transposed.
Cublas::Layout Cublas::layout_of(const Tensor& tensor) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, tensor.dtype == DType::f32 ? CUDA_R_32F : CUDA_R_16BF,
                                   tensor.columns, tensor.rows, tensor.stride),
        "describing a matrix");
  return Layout(layout);
}

Cublas::Plan Cublas::make_plan(const Gemm& gemm) const {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference), "planning a GEMM");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof value),
          "planning a GEMM");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{workspace_bytes});
  // Parts of a split sum then meet in the workspace, in f32 and in a fixed order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  for (const auto operand :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    prefer(operand, uint32_t{16});
  }

  // The library's first choice, not the fastest in a trial, which could differ from run to run.
  Plan plan{layout_of(gemm.weights), layout_of(gemm.input), layout_of(gemm.output)};
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(library_.get(), operation_.get(), plan.weights.get(),
                                       plan.input.get(), plan.output.get(), plan.output.get(),
                                       &preference, 1, &choice, &found),
        "planning a GEMM");
  if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED, "planning a GEMM");
  plan.algorithm = choice.algo;
  return plan;
}

void Cublas::multiply(const Gemm& gemm) {
  const std::array key{gemm.input.rows,
                       gemm.input.columns,
                       gemm.output.columns,
                       gemm.input.stride,
                       gemm.weights.stride,
                       gemm.output.stride,
                       static_cast<int64_t>(gemm.input.dtype)};
  auto* stream = static_cast<cudaStream_t>(stream_.handle());
  auto entry = plans_.find(key);
  if (entry == plans_.end()) entry = plans_.emplace(key, make_plan(gemm)).first;
  const Plan& plan = entry->second;
  const float alpha = 1;
  const float beta = gemm.accumulate ? 1 : 0;
  check(cublasLtMatmul(library_.get(), operation_.get(), &alpha, gemm.weights.data,
                       plan.weights.get(), gemm.input.data, plan.input.get(), &beta,
                       gemm.output.data, plan.output.get(), gemm.output.data, plan.output.get(),
                       &plan.algorithm, workspace_.get(), workspace_bytes, stream),
        "multiplying matrices");
}

}  // namespace shardlm::gpu
