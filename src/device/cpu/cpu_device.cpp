#include "device/cpu/cpu_device.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <mutex>
#include <new>
#include <span>

#include "base/error.h"
#include "device/cpu/kernel_context.h"
#include "device/cpu/kernels.h"

namespace shardlm {
namespace {

struct IsaTraits {
  Isa isa;
  std::string_view name;
  Arithmetic arithmetic;
};

constexpr std::array isas{IsaTraits{Isa::portable, "portable", Arithmetic::portable},
                          IsaTraits{Isa::neondot, "neondot", Arithmetic::portable},
                          IsaTraits{Isa::avx2, "avx2", Arithmetic::fused_8},
                          IsaTraits{Isa::avxvnni, "avxvnni", Arithmetic::fused_8},
                          IsaTraits{Isa::avx512, "avx512", Arithmetic::fused_16},
                          IsaTraits{Isa::avx512vnni, "avx512vnni", Arithmetic::fused_16},
                          IsaTraits{Isa::avx512bf16, "avx512bf16", Arithmetic::bf16_pairs}};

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
  madvise(memory, bytes, use == MemoryUse::sparse ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), [bytes](std::byte* owned) { munmap(owned, bytes); }};
}

// Has the kernel back memory that is about to be written, a huge page to each task. Threads that
// met in a fresh page would each clear one for it. No value changes.
void fault_in(ThreadTeam& team, std::span<std::byte> memory) {
  constexpr int64_t page_bytes = 2 * mebibyte;
  // MADV_POPULATE_WRITE, which old headers lack. Kernels before 5.14 refuse it, and all still
  // works.
  constexpr int populate_for_writing = 23;
  void* first = memory.data();
  size_t left = memory.size();
  if (std::align(page_bytes, 1, first, left) == nullptr) return;
  const auto bytes = static_cast<int64_t>(left);
  team.for_each(divide_up(bytes, page_bytes), [&](int64_t page) {
    const int64_t offset = page * page_bytes;
    madvise(static_cast<std::byte*>(first) + offset, std::min(page_bytes, bytes - offset),
            populate_for_writing);
  });
}

void copy_rows(const Tensor& source, const Tensor& target) {
  invariant(source.rows == target.rows && source.row_bytes() == target.row_bytes(),
            "a copy's two sides are alike");
  if (source.empty()) return;
  for (int64_t row = 0; row < source.rows; ++row) {
    std::memcpy(target.row(row), source.row(row), source.row_bytes());
  }
}

// Runs each kernel at once.
class CpuQueue final : public Queue {
 public:
  CpuQueue(Device& device, const CpuSettings& settings, const CpuKernels& kernels)
      : context_(device, settings, kernels) {}

  void upload(const Tensor& host, const Tensor& target) override { copy_rows(host, target); }
  void download(const Tensor& source, const Tensor& host) override { copy_rows(source, host); }

  void upload_rows(const Tensor& host, const Matrix& target, int64_t first_row) override {
    invariant(!is_coded(target.shape.format) && host.columns == target.shape.columns &&
                  first_row + host.rows <= target.shape.rows(),
              "uploaded rows fit their matrix");
    ThreadTeam& team = context_.team();
    if (first_row == 0) fault_in(team, {target.data, static_cast<size_t>(target.shape.bytes())});
    const FormatKernels format = context_.format_of(target);
    team.for_ranges(host.rows, 4 * strip_rows, [&](Range rows) {
      format.pack(host.slice_rows(rows), target, first_row + rows.begin);
    });
  }

  // Each thread reads its own rows, which so are still in its cache when it spreads them.
  void upload_coded_rows(const ReadCodedRows& read, Range rows, const Matrix& target,
                         int64_t first_row) override {
    invariant(is_coded(target.shape.format) && first_row + rows.size() <= target.shape.rows(),
              "uploaded rows fit their matrix");
    constexpr int64_t task_bytes = mebibyte / 4;
    const int64_t row_bytes = target.shape.row_bytes();
    const int64_t task_rows = round_up(divide_up(task_bytes, row_bytes), strip_rows);
    const FormatKernels format = context_.format_of(target);
    std::exception_ptr failure;
    std::once_flag has_failed;
    const auto upload_part = [&](int64_t task, std::byte* words) {
      const Range part = block_of(rows, task_rows, task);
      try {
        read(part, {words, static_cast<size_t>(part.size() * row_bytes)});
        format.pack(Tensor::dense(words, DType::i32, part.size(), row_bytes / size_of(DType::i32)),
                    target, first_row + part.begin - rows.begin);
      } catch (...) {
        std::call_once(has_failed, [&] { failure = std::current_exception(); });
      }
    };
    context_.for_each_with_bytes(divide_up(rows.size(), task_rows), task_rows * row_bytes,
                                 upload_part);
    if (failure) std::rethrow_exception(failure);
  }

  void run(const Kernel& kernel) override { context_.run(kernel); }
  void sync() override {}

 private:
  KernelContext context_;
};

class CpuDevice final : public Device {
 public:
  CpuDevice(CpuSettings settings, Isa isa, const CpuKernels& kernels)
      : settings_(std::move(settings)), isa_(isa), kernels_(kernels) {}

  std::string description() const override { return std::string(name_of(isa_)); }
  bool is_host() const override { return true; }
  std::string memory_id() const override { return "host"; }
  MemoryBudget memory_budget() const override { return host_memory_budget(); }

  Buffer allocate(int64_t bytes, MemoryUse use) override {
    const bool is_small = bytes < (use == MemoryUse::dense ? mebibyte : mebibyte / 16);
    return is_small ? allocate_small(bytes) : map_pages(bytes, use);
  }

  std::unique_ptr<Queue> create_queue() override {
    return std::make_unique<CpuQueue>(*this, settings_, kernels_);
  }

 private:
  CpuSettings settings_;
  Isa isa_;
  const CpuKernels& kernels_;
};

}  // namespace

std::string_view name_of(Isa isa) {
  return isas.at(static_cast<size_t>(isa)).name;
}

Arithmetic arithmetic_of(Isa isa) {
  return isas.at(static_cast<size_t>(isa)).arithmetic;
}

std::vector<Isa> all_isas() {
  std::vector<Isa> all(isas.size());
  std::ranges::transform(isas, all.begin(), &IsaTraits::isa);
  return all;
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> supported = all_isas();
  std::erase_if(supported, [](Isa isa) { return find_cpu_kernels(isa) == nullptr; });
  return supported;
}

Isa best_isa_for(Arithmetic arithmetic) {
  std::vector<Isa> fitting = supported_isas();
  std::erase_if(fitting, [&](Isa isa) { return arithmetic_of(isa) != arithmetic; });
  invariant(!fitting.empty(), "the processor has the arithmetic that is asked of it");
  return fitting.back();
}

std::unique_ptr<Device> open_cpu_device(const CpuSettings& settings) {
  const Isa best = supported_isas().back();
  const Isa isa = settings.isa.value_or(best);
  const CpuKernels* kernels = find_cpu_kernels(isa);
  if (kernels == nullptr) {
    throw InputError("--isa {}: this processor cannot run it; its best is {}", name_of(isa),
                     name_of(best));
  }
  return std::make_unique<CpuDevice>(settings, isa, *kernels);
}

}  // namespace shardlm
