#include "cuda/fibers.h"

#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "base/error.h"

// Null unless the program is built with AddressSanitizer, which has to know of each stack.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace shardlm::test {
namespace {

using gpu::warp_lanes;

constexpr size_t stack_bytes = size_t{64} * 1024;
constexpr int max_block_threads = 1024;

struct Context {
  std::array<void*, 5> registers{};
  const void* stack = nullptr;
  size_t stack_size = 0;
  void* sanitizer_frames = nullptr;
};

enum class State { runnable, at_warp_barrier, at_block_barrier, ended };

struct Fiber {
  Context context;
  std::vector<std::byte> stack = std::vector<std::byte>(stack_bytes);
  GpuThread thread;
  State state = State::ended;
  int meetings = 0;
};

// The fibers last as long as the program, and take one block after another.
struct Machine {
  std::vector<std::unique_ptr<Fiber>> fibers;
  Context scheduler;
  Fiber* running = nullptr;
  const std::function<void()>* kernel = nullptr;
  // A lane may go on to its next meeting while the others still read this one's.
  std::array<std::array<WarpOffers, 2>, max_block_threads / warp_lanes> offers;
  bool any_flag = false;
  bool any_flag_before = false;
};

Machine& machine() {
  static Machine instance;
  return instance;
}

[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(Context& context) {
  __builtin_longjmp(context.registers.data(), 1);
}

// swapcontext would make two system calls each time, so it only starts a fiber.
[[gnu::noinline, gnu::no_sanitize_address]] void switch_to(Context& from, Context& to,
                                                           const ucontext_t* start = nullptr) {
  if (__builtin_setjmp(from.registers.data()) == 0) {
    if (&__sanitizer_start_switch_fiber != nullptr) {
      __sanitizer_start_switch_fiber(&from.sanitizer_frames, to.stack, to.stack_size);
    }
    if (start != nullptr) setcontext(start);
    jump_to(to);
  }
  if (&__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(from.sanitizer_frames, nullptr, nullptr);
  }
}

void suspend(State state) {
  Machine& gpu = machine();
  gpu.running->state = state;
  switch_to(gpu.running->context, gpu.scheduler);
}

void fiber_main() {
  Machine& gpu = machine();
  if (&__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(nullptr, &gpu.scheduler.stack, &gpu.scheduler.stack_size);
  }
  while (true) {
    suspend(State::ended);
    (*gpu.kernel)();
  }
}

void add_fiber(Machine& gpu) {
  Fiber& fiber = *gpu.fibers.emplace_back(std::make_unique<Fiber>());
  fiber.context.stack = fiber.stack.data();
  fiber.context.stack_size = stack_bytes;
  ucontext_t start{};
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack.data();
  start.uc_stack.ss_size = stack_bytes;
  makecontext(&start, fiber_main, 0);
  gpu.running = &fiber;
  switch_to(gpu.scheduler, fiber.context, &start);
}

// Returns when each lane has ended or waits for the block.
void run_warp(Machine& gpu, int warp, bool backwards) {
  int meeting = warp_lanes;
  while (meeting == warp_lanes) {
    meeting = 0;
    for (int turn = 0; turn < warp_lanes; ++turn) {
      Fiber& fiber = *gpu.fibers[(warp * warp_lanes) + (backwards ? warp_lanes - 1 - turn : turn)];
      if (fiber.state == State::ended) continue;
      gpu.running = &fiber;
      switch_to(gpu.scheduler, fiber.context);
      meeting += fiber.state == State::at_warp_barrier ? 1 : 0;
    }
  }
  invariant(meeting == 0, "all lanes of a warp take part in its operations");
}

// Returns whether any thread waited for earlier kernels.
bool run_block(Machine& gpu, const gpu::Grid& grid, gpu::BlockIndex block, bool backwards) {
  // NaN in every floating-point type.
  std::vector<std::byte> shared(grid.shared_bytes, std::byte{0xFF});
  const auto fibers = std::span(gpu.fibers).first(grid.threads);
  for (int index = 0; index < grid.threads; ++index) {
    fibers[index]->thread = {index, grid.threads, block, shared.data()};
    fibers[index]->state = State::runnable;
    fibers[index]->meetings = 0;
  }
  const int warps = grid.threads / warp_lanes;
  int64_t ended = 0;
  while (ended == 0) {
    for (int turn = 0; turn < warps; ++turn) {
      run_warp(gpu, backwards ? warps - 1 - turn : turn, backwards);
    }
    gpu.any_flag_before = std::exchange(gpu.any_flag, false);
    ended = std::ranges::count(fibers, State::ended, [](auto& fiber) { return fiber->state; });
  }
  invariant(ended == grid.threads, "all threads of a block take part in its barriers");
  return std::ranges::any_of(fibers, [](auto& fiber) { return fiber->thread.has_waited; });
}

}  // namespace

void run_grid(const gpu::Grid& grid, const std::function<void()>& kernel) {
  invariant(grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.y <= 65535 && grid.z <= 65535 &&
                grid.threads > 0 && grid.threads <= max_block_threads &&
                grid.threads % warp_lanes == 0,
            "a grid is within a GPU's limits");
  Machine& gpu = machine();
  while (std::ssize(gpu.fibers) < grid.threads) {
    add_fiber(gpu);
  }
  gpu.kernel = &kernel;
  // Every other grid takes its blocks, warps and lanes in the opposite order.
  static bool backwards = false;
  backwards = !backwards;
  const int64_t blocks = grid.x * grid.y * grid.z;
  bool has_waited = false;
  for (int64_t turn = 0; turn < blocks; ++turn) {
    const int64_t index = backwards ? blocks - 1 - turn : turn;
    const gpu::BlockIndex block{static_cast<int>(index % grid.x),
                                static_cast<int>(index / grid.x % grid.y),
                                static_cast<int>(index / grid.x / grid.y)};
    has_waited = run_block(gpu, grid, block, backwards) || has_waited;
  }
  invariant(has_waited, "a kernel waits for earlier kernels");
}

GpuThread& this_gpu_thread() {
  return machine().running->thread;
}

const WarpOffers& meet_warp(Offer offer) {
  Machine& gpu = machine();
  Fiber& fiber = *gpu.running;
  WarpOffers& offers = gpu.offers[fiber.thread.index / warp_lanes][fiber.meetings++ % 2];
  offers[fiber.thread.index % warp_lanes] = offer;
  suspend(State::at_warp_barrier);
  return offers;
}

bool meet_block(bool flag) {
  machine().any_flag = machine().any_flag || flag;
  suspend(State::at_block_barrier);
  return machine().any_flag_before;
}

}  // namespace shardlm::test
