#include "device/cuda/matmul/cublas.h"

#include <fmt/format.h>

#include <stdexcept>

#include "device/cuda/status.h"

namespace shardlm::gpu {
namespace {

// What NVIDIA recommends for Hopper, and enough for the others.
constexpr size_t workspace_bytes = 32 * mebibyte;
constexpr size_t most_plans = 4096;

void check(cublasStatus_t status, const char* doing) {
  if (status == CUBLAS_STATUS_ALLOC_FAILED) gpu::check(cudaErrorMemoryAllocation, doing);
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(
        fmt::format("cuBLASLt failed while {}: {}", doing, cublasLtGetStatusString(status)));
  }
}

void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
         cublasOperation_t value) {
  check(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof value),
        "describing a GEMM");
}

// cuBLAS wants one even where it is not read.
const Tensor& addend_of(const Matmul& matmul) {
  return matmul.addend.empty() ? matmul.output : matmul.addend;
}

}  // namespace

Cublas::Cublas(Stream& stream) : stream_(stream), workspace_(stream.allocate(workspace_bytes)) {
  cublasLtHandle_t library = nullptr;
  check(cublasLtCreate(&library), "starting");
  library_.reset(library);
}

// cuBLAS stores matrices by columns, so it sees each of our tensors transposed.
Cublas::Layout Cublas::layout_of(const Tensor& tensor) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, tensor.dtype == DType::f32 ? CUDA_R_32F : CUDA_R_16BF,
                                   tensor.columns, tensor.rows, tensor.stride),
        "describing a matrix");
  return Layout(layout);
}

Cublas::Plan Cublas::make_plan(const Matmul& matmul) const {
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

  // This compute type never rounds f32 operands to TF32.
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F), "planning a GEMM");
  Plan plan{decltype(Plan::operation)(operation), layout_of(matmul.left.tensor),
            layout_of(matmul.right.tensor), layout_of(addend_of(matmul)), layout_of(matmul.output)};
  // In its terms, output = right * transpose(left).
  set(operation, CUBLASLT_MATMUL_DESC_TRANSA, matmul.right.transposed ? CUBLAS_OP_N : CUBLAS_OP_T);
  set(operation, CUBLASLT_MATMUL_DESC_TRANSB, matmul.left.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);

  // The library's first choice, not the fastest in a trial, which could differ from run to run.
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(library_.get(), operation, plan.right.get(), plan.left.get(),
                                       plan.addend.get(), plan.output.get(), &preference, 1,
                                       &choice, &found),
        "planning a GEMM");
  if (found == 0) check(CUBLAS_STATUS_NOT_SUPPORTED, "planning a GEMM");
  plan.algorithm = choice.algo;
  return plan;
}

void Cublas::multiply(const Matmul& matmul) {
  const auto& [left, right, scale, bias, addend, output] = matmul;
  const std::array<int64_t, 11> key{output.rows,
                                    output.columns,
                                    left.columns(),
                                    left.tensor.stride,
                                    right.tensor.stride,
                                    addend_of(matmul).stride,
                                    output.stride,
                                    static_cast<int64_t>(left.tensor.dtype),
                                    static_cast<int64_t>(output.dtype),
                                    left.transposed,
                                    right.transposed};
  auto* stream = static_cast<cudaStream_t>(stream_.handle());
  auto entry = plans_.find(key);
  if (entry == plans_.end()) {
    // Training meets new token counts for as long as it runs.
    if (plans_.size() == most_plans) plans_.clear();
    entry = plans_.emplace(key, make_plan(matmul)).first;
  }
  const Plan& plan = entry->second;
  const float beta = addend.empty() ? 0 : 1;
  check(cublasLtMatmul(library_.get(), plan.operation.get(), &scale, right.tensor.data,
                       plan.right.get(), left.tensor.data, plan.left.get(), &beta,
                       addend_of(matmul).data, plan.addend.get(), output.data, plan.output.get(),
                       &plan.algorithm, workspace_.get(), workspace_bytes, stream),
        "multiplying matrices");
}

}  // namespace shardlm::gpu
