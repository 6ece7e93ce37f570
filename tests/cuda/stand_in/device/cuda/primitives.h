// Takes the place of the header of this name in src/, which says what each function does.
#pragma once

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>

#include "base/dtype.h"
#include "base/error.h"
#include "cuda/fibers.h"
#include "cuda/host_stream.h"
#include "device/cuda/fragments.h"

#define GPU_FUNCTION inline
#define GPU_UNROLL
#define GPU_NO_UNROLL

namespace shardlm::gpu {

inline int thread_index() {
  return test::this_gpu_thread().index;
}

inline int block_threads() {
  return test::this_gpu_thread().block_threads;
}

inline BlockIndex block_index() {
  return test::this_gpu_thread().block;
}

inline void* shared_memory() {
  return test::this_gpu_thread().shared_memory;
}

inline void sync_block() {
  test::meet_block(false);
}

inline void sync_warp() {
  test::meet_warp({});
}

inline float float_from_bits(uint32_t bits) {
  return std::bit_cast<float>(bits);
}

inline uint32_t bits_of(float value) {
  return std::bit_cast<uint32_t>(value);
}

inline uint32_t bf16_pair(float first, float second) {
  return bf16_from_float(first) | (uint32_t{bf16_from_float(second)} << 16);
}

inline float widen_f16(uint16_t bits) {
  return float_from_f16(bits);
}

inline uint16_t narrow_to_f16(float value) {
  return f16_from_float(value);
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  const uint64_t both = low | (uint64_t{high} << 32);
  uint32_t picked = 0;
  for (int byte = 0; byte < 4; ++byte) {
    picked |= ((both >> (8 * ((choices >> (4 * byte)) & 7))) & 0xFFU) << (8 * byte);
  }
  return picked;
}

inline float power_of_two(float exponent) {
  return std::exp2(exponent);
}

inline float inverse_root(float value) {
  return 1 / std::sqrt(value);
}

inline float product_of(float left, float right) {
  return left * right;
}

inline float quick_quotient(float dividend, float divisor) {
  return dividend / divisor;
}

inline int64_t clock_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void wait_for_earlier_kernels() {
  test::this_gpu_thread().has_waited = true;
}

inline void let_next_kernel_start() {}

float shuffle_xor(float value, int lane_mask);
uint32_t warp_max_bits(uint32_t value);
bool is_last_to_arrive(uint32_t* counter, int blocks);
void prefetch(const void* start, int bytes);
void start_copy(void* target, const void* source, bool is_present);
void finish_copies();
void end_copy_group();
void finish_copy_groups(int pending);
Chunk load_matrices(const void* row);
Chunk load_matrices_transposed(const void* row);
void multiply_add(Quad& sums, const Chunk& a, uint32_t b_low, uint32_t b_high);
void multiply_add(Dots& sums, const Chunk& a, uint32_t b_low, uint32_t b_high);

inline void multiply_add(Dots& sums, uint32_t a_upper, uint32_t a_lower, uint32_t b) {
  multiply_add(sums, {{a_upper, a_lower, 0, 0}}, b, 0);
}

template <class Kernel>
void launch(Stream& stream, const Grid& grid, const Kernel& kernel) {
  invariant(grid.threads <= Kernel::max_threads, "a block is within its kernel's bounds");
  constexpr bool is_for_hopper = requires { Kernel::needs_warpgroups; };
  invariant(grid.shared_bytes <= (is_for_hopper ? 227 : 99) * 1024,
            "every GPU that runs a kernel has its shared memory");
  dynamic_cast<test::HostStream&>(stream).enqueue([grid, kernel] { test::run_grid(grid, kernel); });
}

}  // namespace shardlm::gpu
