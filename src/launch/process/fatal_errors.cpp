// Ends the process with one line where it would otherwise abort: when an exception leaves a thread
// or a destructor, and when memory runs out in the bridge, whose Rust code cannot unwind from that.
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <exception>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "launch/failure.h"

namespace shardlm {
namespace {

struct FatalErrors {
  std::function<void(const Failure&)> speak;
  // Given back to make room for the message.
  std::vector<char> reserve = std::vector<char>(size_t{1} << 16);
  std::atomic<std::thread::id> speaker;
};

// A global, because the handlers can reach nothing else. It outlives every thread.
FatalErrors* fatal_errors = nullptr;

[[noreturn]] void end_for_current_exception() {
  if (fatal_errors == nullptr || !std::current_exception()) std::abort();
  std::thread::id speaker;
  if (!fatal_errors->speaker.compare_exchange_strong(speaker, std::this_thread::get_id())) {
    if (speaker == std::this_thread::get_id()) _exit(exit_failure);
    while (true) {
      pause();
    }
  }
  fatal_errors->reserve = std::vector<char>();
  const Failure failure = current_failure();
  fatal_errors->speak(failure);
  _exit(failure.exit_code());
}

[[noreturn]] void end_for_lack_of_memory() {
  try {
    throw std::bad_alloc();
  } catch (const std::bad_alloc&) {
    end_for_current_exception();
  }
}

void* allocated(void* block, size_t bytes) {
  if (block == nullptr && bytes > 0) end_for_lack_of_memory();
  return block;
}

}  // namespace

void on_fatal_error(std::function<void(const Failure&)> speak) {
  if (fatal_errors == nullptr) fatal_errors = new FatalErrors;
  fatal_errors->speak = std::move(speak);
  std::set_terminate(end_for_current_exception);
}

// The linker's --wrap sends here the calls of what is linked statically. Those of operator new and
// of MPI are not among them, so they still fail in their own ways.
void* real_malloc(size_t bytes) asm("__real_malloc");
void* real_calloc(size_t count, size_t bytes) asm("__real_calloc");
void* real_realloc(void* block, size_t bytes) asm("__real_realloc");
int real_memalign(void** block, size_t alignment, size_t bytes) asm("__real_posix_memalign");
void* checked_malloc(size_t bytes) asm("__wrap_malloc");
void* checked_calloc(size_t count, size_t bytes) asm("__wrap_calloc");
void* checked_realloc(void* block, size_t bytes) asm("__wrap_realloc");
int checked_memalign(void** block, size_t alignment, size_t bytes) asm("__wrap_posix_memalign");

void* checked_malloc(size_t bytes) {
  return allocated(real_malloc(bytes), bytes);
}

void* checked_calloc(size_t count, size_t bytes) {
  return allocated(real_calloc(count, bytes), count * bytes);
}

void* checked_realloc(void* block, size_t bytes) {
  return allocated(real_realloc(block, bytes), bytes);
}

int checked_memalign(void** block, size_t alignment, size_t bytes) {
  const int error = real_memalign(block, alignment, bytes);
  if (error == ENOMEM) end_for_lack_of_memory();
  return error;
}

}  // namespace shardlm
