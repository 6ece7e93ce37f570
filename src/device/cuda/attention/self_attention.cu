// Launches training's attention and its gradients.
#include "base/error.h"
#include "device/cuda/attention/plain_self_attention.h"
#include "device/cuda/attention/self_attention.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {
namespace {

template <int dim>
struct OnTensorCores {
  using Forward = SelfAttentionKernel<dim>;
  using QueryGradient = QueryGradientKernel<dim>;
  using KeyGradient = KeyGradientKernel<dim>;
};

template <class Element, int dim>
struct Plain {
  using Forward = PlainSelfAttentionKernel<Element, dim>;
  using QueryGradient = PlainQueryGradientKernel<Element, dim>;
  using KeyGradient = PlainKeyGradientKernel<Element, dim>;
};

// Calls `visit` with the kernels that suit the attention and any further tensors of heads.
template <class Visit>
void with_kernels(const SelfAttention& attention, std::initializer_list<Tensor> others,
                  Visit visit) {
  const int64_t head_dim = attention.head_dim;
  invariant(head_dim <= max_gpu_head_dim, "a head is at most max_gpu_head_dim wide");
  const bool fits_tensor_cores =
      attention.queries.dtype == DType::bf16 && head_dim % 8 == 0 && hold_packs(8, others) &&
      hold_packs(8, {attention.queries, attention.keys, attention.values, attention.output});
  if (fits_tensor_cores && head_dim <= 64) {
    visit(OnTensorCores<64>{});
  } else if (fits_tensor_cores && head_dim <= 128) {
    visit(OnTensorCores<128>{});
  } else {
    with_element(attention.queries.dtype, [&]<class Element>(Element) {
      if (head_dim <= 64) {
        visit(Plain<Element, 64>{});
      } else {
        visit(Plain<Element, max_gpu_head_dim>{});
      }
    });
  }
}

template <class Kernel, class Arguments>
void launch_over(Stream& stream, const Arguments& arguments, int heads) {
  launch(stream,
         arguments.grid(heads, Kernel::block_tokens, Kernel::max_threads, Kernel::shared_bytes),
         Kernel{arguments});
}

}  // namespace

void enqueue(Workspace& workspace, const SelfAttention& kernel) {
  if (kernel.output.empty()) return;
  const Sequences sequences{kernel};
  with_kernels(kernel, {}, [&]<class Kernels>(Kernels) {
    launch_over<typename Kernels::Forward>(workspace.stream(), sequences, sequences.query_heads);
  });
}

void enqueue(Workspace& workspace, const SelfAttentionGradient& kernel) {
  const SelfAttention& forward = kernel.forward;
  if (forward.output.empty()) return;
  auto* notes = reinterpret_cast<QueryNote*>(
      workspace.scratch(forward.log_sums.rows * forward.log_sums.columns * sizeof(QueryNote)));
  const SequenceGradients sequences{
      {forward},           kernel.output_gradient, kernel.query_gradient,
      kernel.key_gradient, kernel.value_gradient,  notes};
  Stream& stream = workspace.stream();
  with_kernels(
      forward,
      {kernel.output_gradient, kernel.query_gradient, kernel.key_gradient, kernel.value_gradient},
      [&]<class Kernels>(Kernels) {
        launch_over<typename Kernels::QueryGradient>(stream, sequences, sequences.query_heads);
        launch_over<typename Kernels::KeyGradient>(stream, sequences, sequences.kv_heads);
      });
}

}  // namespace shardlm::gpu
