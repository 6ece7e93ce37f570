// Opens this process's cores as a Device.
#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "base/waitable_counter.h"
#include "device/device.h"

namespace shardlm {

// The instruction sets that kernels are built for. Each can run those before it.
enum class Isa { portable, avx2, avx512, avx512bf16 };

std::string_view name_of(Isa isa);

// What this build and processor can run, the best last.
std::vector<Isa> supported_isas();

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
