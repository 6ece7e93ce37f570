// Hopper's products for a warpgroup: four warps, of which each has 16 of the rows. They run while
// the warps go on, and read one factor straight from shared memory. Like primitives.h, the tests
// put another header in this one's place. Only code built for sm_90a has them.
#pragma once

#include "device/cuda/primitives.h"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define GPU_HAS_WARPGROUPS 1
#else
#define GPU_HAS_WARPGROUPS 0
#endif

namespace shardlm::gpu {

// A barrier of the whole block, which its warpgroups may reach at different places in the code.
template <int threads>
GPU_FUNCTION void meet_warpgroups() {
  asm volatile("barrier.sync 1, %0;" ::"n"(threads) : "memory");
}

// After the next barrier, products see what this thread has put in shared memory.
GPU_FUNCTION void show_to_products() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Before products whose registers this thread has written.
GPU_FUNCTION void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

GPU_FUNCTION void end_product_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the latest `pending` groups.
template <int pending>
GPU_FUNCTION void finish_product_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Keeps the compiler from moving a use of these registers past this point, either way.
template <size_t count>
GPU_FUNCTION void pin(std::array<Quad, count>& sums) {
  GPU_UNROLL
  for (size_t index = 0; index < 4 * count; ++index) {
    asm volatile("" : "+f"(sums[index / 4][index % 4])::"memory");
  }
}

#define GPU_QUAD(index) \
  "+f"(sums[index][0]), "+f"(sums[index][1]), "+f"(sums[index][2]), "+f"(sums[index][3])
#define GPU_QUADS(first) \
  GPU_QUAD(first), GPU_QUAD(first + 1), GPU_QUAD(first + 2), GPU_QUAD(first + 3)
#define GPU_FIRST_SUMS                                                     \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// Starts sums[16 x n] = a[16 x 16] * b, added to the sums if `adds`, in multiply_add's layout. n is
// 64 or 128. `b` points into panels: rows of 64 bf16 values, aligned to 1,024 bytes, with chunk c
// of row r in place c ^ (r % 8). It has n rows of one panel, from a row that is a multiple of 8
// and a column that is one of 16. If `transposed`, it has 16 rows of n / 64 panels.
template <bool transposed, bool adds, size_t count>
GPU_FUNCTION void start_product(std::array<Quad, count>& sums, const Chunk& a, const std::byte* b,
                                int panel_bytes) {
  constexpr uint64_t swizzle_of_128_bytes = uint64_t{1} << 62;
  constexpr uint64_t eight_rows = uint64_t{1024 / 16} << 32;
  const uint64_t descriptor =
      swizzle_of_128_bytes | eight_rows |
      ((static_cast<uint32_t>(panel_bytes / 16) << 16) + ((shared_address(b) & 0x3FFFFU) / 16));
  if constexpr (count == 8) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" GPU_FIRST_SUMS
                 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
                 : GPU_QUADS(0), GPU_QUADS(4)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int{adds}),
                   "n"(int{transposed}));
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" GPU_FIRST_SUMS
        ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
        "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;"
        : GPU_QUADS(0), GPU_QUADS(4), GPU_QUADS(8), GPU_QUADS(12)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int{adds}),
          "n"(int{transposed}));
  }
}

#undef GPU_FIRST_SUMS
#undef GPU_QUADS
#undef GPU_QUAD

}  // namespace shardlm::gpu
