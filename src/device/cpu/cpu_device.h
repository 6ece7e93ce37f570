// Opens this process's cores as a Device.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/waitable_counter.h"
#include "device/device.h"

namespace shardlm {

// What decides the bits of a result, and so what a job's ranks must share. Products of quantized
// blocks are exact integers, so no instruction for those makes another. A processor that has one
// has those before it.
enum class Arithmetic {
  // Sums along a row, as in a norm or a softmax, have 4 lanes. On x86 multiply-adds round twice.
  portable,
  // They have 8 lanes, or 16, and multiply-adds are fused.
  fused_8,
  fused_16,
  // As fused_16, but what meets bf16 is rounded to bf16, and products are added in pairs.
  bf16_pairs,
};

// The instruction sets that kernels are built for. Each rank may pick its own.
enum class Isa { portable, neondot, avx2, avxvnni, avx512, avx512vnni, avx512bf16 };

std::vector<Isa> all_isas();

std::string_view name_of(Isa isa);
Arithmetic arithmetic_of(Isa isa);

// What this build and processor can run, the best last.
std::vector<Isa> supported_isas();

// The best of those that has this arithmetic. There must be one.
Isa best_isa_for(Arithmetic arithmetic);

struct CpuSettings {
  int threads = 1;
  // For each thread, the operating system's number of the core to bind it to. Empty: unbound.
  // The thread that creates the queue is the first.
  std::vector<int> cores;
  WaitStyle wait_style = WaitStyle::yield;
  // Default: the best supported.
  std::optional<Isa> isa;
};

// Throws InputError if the processor lacks the instruction set.
std::unique_ptr<Device> open_cpu_device(const CpuSettings& settings);

}  // namespace shardlm
