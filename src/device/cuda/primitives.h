// All that the kernels use of the GPU beyond plain C++. The tests put a header of the same name in
// this one's place, and so run the same kernels on the host.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "device/cuda/fragments.h"
#include "device/cuda/status.h"
#include "device/cuda/stream.h"

#define GPU_FUNCTION __device__ __forceinline__
#define GPU_UNROLL _Pragma("unroll")
#define GPU_NO_UNROLL _Pragma("unroll 1")

namespace shardlm::gpu {

constexpr uint32_t all_lanes = 0xFFFFFFFFU;

GPU_FUNCTION int thread_index() {
  return static_cast<int>(threadIdx.x);
}

GPU_FUNCTION int block_threads() {
  return static_cast<int>(blockDim.x);
}

GPU_FUNCTION BlockIndex block_index() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.z)};
}

// The block's Grid::shared_bytes, aligned to 1,024.
GPU_FUNCTION void* shared_memory() {
  extern __shared__ __align__(1024) uint4 memory[];
  return memory;
}

GPU_FUNCTION void sync_block() {
  __syncthreads();
}

GPU_FUNCTION void sync_warp() {
  __syncwarp();
}

GPU_FUNCTION float shuffle_xor(float value, int lane_mask) {
  return __shfl_xor_sync(all_lanes, value, lane_mask);
}

GPU_FUNCTION uint32_t warp_max_bits(uint32_t value) {
  return __reduce_max_sync(all_lanes, value);
}

// True in the last of `blocks` blocks to call it, which then sees what the others wrote before.
// The counter starts at zero and is left at zero.
GPU_FUNCTION bool is_last_to_arrive(uint32_t* counter, int blocks) {
  __syncthreads();
  bool is_last = false;
  if (threadIdx.x == 0) {
    const uint32_t last = blocks - 1;
    uint32_t before = 0;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(last)
                 : "memory");
    is_last = before == last;
  }
  return __syncthreads_or(is_last) != 0;
}

// A kernel may start while those before it still run. Until this returns it must write nothing,
// and read only what no kernel writes.
GPU_FUNCTION void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, the next kernel may start.
GPU_FUNCTION void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A hint to bring memory into the L2 cache. Both arguments are multiples of 16.
GPU_FUNCTION void prefetch([[maybe_unused]] const void* start, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

GPU_FUNCTION uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes from global to shared memory, or zeros if `is_present` is false. It has
// no hint for the L2 cache, as with one ptxas 13.0 makes an illegal instruction in some kernels.
GPU_FUNCTION void start_copy(void* target, const void* source, bool is_present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)),
               "l"(source), "r"(is_present ? 16 : 0)
               : "memory");
}

// Waits for this thread's copies.
GPU_FUNCTION void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// The copies that this thread has started since its last call become a group, which may be empty.
GPU_FUNCTION void end_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but this thread's latest `pending` groups, which are fewer than most_copy_groups.
template <int least = 0>
GPU_FUNCTION void finish_copy_groups(int pending) {
  if constexpr (least + 1 < most_copy_groups) {
    if (pending > least) return finish_copy_groups<least + 1>(pending);
  }
  asm volatile("cp.async.wait_group %0;" ::"n"(least) : "memory");
}

// Loads four 8x8 bf16 matrices from shared memory. Lane 8m + r names row r of matrix m. Lane
// 4r + c gets elements 2c and 2c + 1 of row r of each.
GPU_FUNCTION Chunk load_matrices(const void* row) {
  Chunk pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(row))
               : "memory");
  return pairs;
}

GPU_FUNCTION Chunk load_matrices_transposed(const void* row) {
  Chunk pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(row))
               : "memory");
  return pairs;
}

// sums[16x8] += a[16x16] * transpose(b[8x16]) on tensor cores. With k = 2c, lane 4r + c holds the
// pairs that start at a[r][k], a[r + 8][k], a[r][k + 8] and a[r + 8][k + 8]; at b[r][k] and
// b[r][k + 8]; and at sums[r][k] and sums[r + 8][k].
GPU_FUNCTION void multiply_add(Quad& sums, const Chunk& a, uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// The same for signed bytes and a depth of 32: each word holds four of them in place of a pair.
GPU_FUNCTION void multiply_add(Dots& sums, const Chunk& a, uint32_t b_low, uint32_t b_high) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high));
}

// And for a depth of 16, with a word of a[r], of a[r + 8] and of b[r].
GPU_FUNCTION void multiply_add(Dots& sums, uint32_t a_upper, uint32_t a_lower, uint32_t b) {
  asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a_upper), "r"(a_lower), "r"(b));
}

// Rounds both to nearest even.
GPU_FUNCTION uint32_t bf16_pair(float first, float second) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

GPU_FUNCTION float widen_f16(uint16_t bits) {
  float value = 0;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest even.
GPU_FUNCTION uint16_t narrow_to_f16(float value) {
  uint16_t bits = 0;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Nibble i of `choices`, which is below 8, says which of the two words' bytes becomes byte i.
GPU_FUNCTION uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  return __byte_perm(low, high, choices);
}

GPU_FUNCTION float float_from_bits(uint32_t bits) {
  return __uint_as_float(bits);
}

GPU_FUNCTION uint32_t bits_of(float value) {
  return __float_as_uint(value);
}

// Within two units in the last place.
GPU_FUNCTION float power_of_two(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Likewise.
GPU_FUNCTION float inverse_root(float value) {
  return rsqrtf(value);
}

// Rounded by itself, where the compiler might have fused it with an addition.
GPU_FUNCTION float product_of(float left, float right) {
  return __fmul_rn(left, right);
}

// Within two units in the last place, for a divisor below 2^126.
GPU_FUNCTION float quick_quotient(float dividend, float divisor) {
  return __fdividef(dividend, divisor);
}

GPU_FUNCTION int64_t clock_ns() {
  int64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::max_threads, Kernel::min_resident_blocks)
    run_kernel(const __grid_constant__ Kernel kernel) {
  kernel();
}

// Calls `kernel` on every thread of the grid.
template <class Kernel>
void launch(Stream& stream, const Grid& grid, const Kernel& kernel) {
  constexpr int64_t default_shared_limit = 48 * 1024;
  if (grid.shared_bytes > default_shared_limit) {
    check(cudaFuncSetAttribute(run_kernel<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "reserving shared memory");
    // A multiprocessor cannot make more room while it runs a block.
    check(cudaFuncSetAttribute(run_kernel<Kernel>, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "reserving shared memory");
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;

  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.x, grid.y, grid.z);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream.handle());
  config.attrs = &overlap;
  config.numAttrs = stream.traits().overlaps_kernels ? 1 : 0;
  check(cudaLaunchKernelEx(&config, run_kernel<Kernel>, kernel), "launching a kernel");
}

}  // namespace shardlm::gpu
