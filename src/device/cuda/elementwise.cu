// Launches the training kernels in which each element depends on a few others at most.
#include "device/cuda/kernels/activation.h"
#include "device/cuda/kernels/copies.h"
#include "device/cuda/kernels/rotate.h"
#include "device/cuda/kernels/updates.h"
#include "device/cuda/launchers.h"

namespace shardlm::gpu {
namespace {

// `shape` is that of the activation's output.
template <template <class, bool> class Body, class Job>
void enqueue_activation(Workspace& workspace, const Job& job, const Tensor& shape, bool is_packed) {
  with_packing<8>(shape.dtype, is_packed, [&]<class Narrow>(Narrow) {
    if (job.input.columns > shape.columns) {
      for_each_pack(workspace.stream(), shape.rows, shape.columns, Body<Narrow, true>{job});
    } else {
      for_each_pack(workspace.stream(), shape.rows, shape.columns, Body<Narrow, false>{job});
    }
  });
}

template <template <int> class Body, class Job>
void enqueue_update(Workspace& workspace, const Job& job, std::initializer_list<Tensor> state) {
  const Update& update = job.update;
  if (hold_packs(4, state) && hold_packs(4, {update.weights, update.gradient, update.rounded})) {
    for_each_pack(workspace.stream(), update.weights.rows, update.weights.columns, Body<4>{job});
  } else {
    for_each_pack(workspace.stream(), update.weights.rows, update.weights.columns, Body<1>{job});
  }
}

void enqueue_copy(Workspace& workspace, const GatherRows& kernel, float scale) {
  const Tensor& output = kernel.output;
  const bool is_packed = hold_packs(4, {kernel.table, output});
  with_packing<4>(kernel.table.dtype, is_packed, [&]<class Source>(Source) {
    with_element(output.dtype, [&]<class Element>(Element) {
      for_each_pack(workspace.stream(), output.rows, output.columns,
                    CopyRows<Source, Packing<Element, Source::width>>{kernel, scale});
    });
  });
}

}  // namespace

void enqueue(Workspace& workspace, const GatherRows& kernel) {
  enqueue_copy(workspace, kernel, 1);
}

void enqueue(Workspace& workspace, const Convert& kernel) {
  enqueue_copy(workspace, GatherRows{kernel.input, {}, kernel.accumulate, kernel.output},
               kernel.scale);
}

void enqueue(Workspace& workspace, const Clear& kernel) {
  const Tensor& output = kernel.output;
  const DType as_wide = size_of(output.dtype) == size_of(DType::f32) ? DType::f32 : DType::bf16;
  with_packing<4>(as_wide, hold_packs(4, {output}), [&]<class Target>(Target) {
    for_each_pack(workspace.stream(), output.rows, output.columns, WriteZeros<Target>{output});
  });
}

void enqueue(Workspace& workspace, const ScatterRows& kernel) {
  if (kernel.input.empty()) return;
  launch(workspace.stream(),
         {.x = kernel.input.rows,
          .y = divide_up(kernel.input.columns, ScatterRowsKernel::block_columns),
          .threads = ScatterRowsKernel::max_threads},
         ScatterRowsKernel{kernel});
}

void enqueue(Workspace& workspace, const Activate& kernel) {
  enqueue_activation<ActivatePack>(workspace, kernel, kernel.output,
                                   hold_packs(8, {kernel.input, kernel.output}));
}

void enqueue(Workspace& workspace, const ActivateGradient& kernel) {
  enqueue_activation<ActivateGradientPack>(
      workspace, kernel, kernel.output_gradient,
      hold_packs(8, {kernel.input, kernel.output_gradient, kernel.input_gradient}));
}

void enqueue(Workspace& workspace, const Rotate& kernel) {
  const Tensor& heads = kernel.heads;
  if (heads.empty()) return;
  const int64_t pairs = kernel.rotation.columns / 2;
  const bool is_packed =
      pairs % 4 == 0 && kernel.head_dim % 4 == 0 && hold_packs(4, {heads, kernel.rotation});
  with_packing<4>(heads.dtype, is_packed, [&]<class Narrow>(Narrow) {
    for_each_pack(workspace.stream(), heads.rows, heads.columns / kernel.head_dim * pairs,
                  RotatePack<Narrow>{kernel});
  });
}

void enqueue(Workspace& workspace, const AdamUpdate& kernel) {
  enqueue_update<AdamPack>(workspace, kernel, {kernel.first, kernel.second});
}

void enqueue(Workspace& workspace, const SgdUpdate& kernel) {
  enqueue_update<SgdPack>(workspace, kernel, {kernel.velocity});
}

}  // namespace shardlm::gpu
