#include "device/cpu/cpu_device.h"

#include <sys/mman.h>

#include <array>
#include <cstring>
#include <new>

#include "base/error.h"
#include "device/cpu/cpu_queue.h"
#include "device/cpu/simd_kernels.h"

namespace shardlm {
namespace {

constexpr std::array<std::string_view, 4> isa_names{"portable", "avx2", "avx512", "avx512bf16"};

// From the heap, where the sanitizers can watch its bounds.
Buffer allocate_small(int64_t bytes) {
  static constexpr std::align_val_t alignment{256};
  auto* memory = static_cast<std::byte*>(::operator new(bytes, alignment));
  std::memset(memory, 0, bytes);
  return {memory, [](std::byte* owned) { ::operator delete(owned, alignment); }};
}

Buffer map_pages(int64_t bytes, MemoryUse use) {
  const bool is_dense = use == MemoryUse::dense;
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | (is_dense ? 0 : MAP_NORESERVE), -1, 0);
  if (memory == MAP_FAILED) {
    throw InputError(
        "the system refused {} MiB of memory; check `ulimit -v`, or use a smaller model",
        divide_up(bytes, mebibyte));
  }
  // Only advice: a kernel without huge pages refuses it, and all still works.
  madvise(memory, bytes, is_dense ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return {static_cast<std::byte*>(memory), [bytes](std::byte* owned) { munmap(owned, bytes); }};
}

class CpuDevice final : public Device {
 public:
  CpuDevice(CpuSettings settings, Isa isa, const SimdKernels& simd)
      : settings_(std::move(settings)), isa_(isa), simd_(simd) {}

  std::string description() const override { return std::string(name_of(isa_)); }
  bool is_host() const override { return true; }
  std::string memory_id() const override { return "host"; }
  MemoryBudget memory_budget() const override { return host_memory_budget(); }

  Buffer allocate(int64_t bytes, MemoryUse use) override {
    const bool is_small = bytes < (use == MemoryUse::dense ? mebibyte : mebibyte / 16);
    return is_small ? allocate_small(bytes) : map_pages(bytes, use);
  }

  std::unique_ptr<Queue> create_queue() override {
    return create_cpu_queue(*this, settings_, isa_, simd_);
  }

 private:
  CpuSettings settings_;
  Isa isa_;
  const SimdKernels& simd_;
};

}  // namespace

std::string_view name_of(Isa isa) {
  return isa_names.at(static_cast<size_t>(isa));
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> supported;
  for (const Isa isa : {Isa::portable, Isa::avx2, Isa::avx512, Isa::avx512bf16}) {
    if (find_simd_kernels(isa) != nullptr) supported.push_back(isa);
  }
  return supported;
}

std::unique_ptr<Device> open_cpu_device(const CpuSettings& settings) {
  const Isa best = supported_isas().back();
  const Isa isa = settings.isa.value_or(best);
  const SimdKernels* simd = find_simd_kernels(isa);
  if (simd == nullptr) {
    throw InputError("--isa {}: this processor cannot run it; its best is {}", name_of(isa),
                     name_of(best));
  }
  return std::make_unique<CpuDevice>(settings, isa, *simd);
}

}  // namespace shardlm
