// The flags that several subcommands have in common.
#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flags.h"
#include "cli/host_flags.h"
#include "device/cpu/cpu_device.h"
#include "device/storage.h"

namespace shardlm {

constexpr std::string_view default_model = "HuggingFaceTB/SmolLM2-135M-Instruct";
constexpr std::string_view model_help = "A Hugging Face folder or hub id";
constexpr int max_ranks = 1024;

// Also sets `model` to the default.
void add_model_flag(Flags& flags, std::string& model);
void add_weights_flag(Flags& flags, std::optional<WeightFormat>& format);
void add_json_flag(Flags& flags, bool& json);
void add_threads_flag(Flags& flags, std::optional<int>& threads);
void add_isa_flag(Flags& flags, std::optional<Isa>& isa);

// --ranks, --split and --stages: how the work is cut.
struct CutFlags {
  std::optional<int> ranks;
  // --ranks auto, which sets `ranks` for this host.
  bool follows_nodes = false;
  std::vector<double> split;
  // --split auto, which leaves `split` empty.
  bool follows_speeds = false;
  int stages = 1;
  // For a series of rank counts: one too small for `stages` has a stage for each rank.
  bool allows_fewer_stages = false;

  void add_to(Flags& flags);
  // Only inference has stages.
  void add_stages_to(Flags& flags);

  // The count that the flags ask for, if any. Throws InputError if they disagree.
  std::optional<int> rank_count() const;

  // Each rank's share of the work. Throws InputError unless --split has that many, and
  // every stage gets a rank.
  std::vector<double> shares(int rank_count) const;
};

enum class DeviceKind { cpu, cuda };

constexpr std::string_view name_of(DeviceKind kind) {
  return kind == DeviceKind::cpu ? "cpu" : "cuda";
}

// The cut, and where and how the ranks run.
struct JobFlags {
  CutFlags cut;
  HostFlags hosts;
  std::optional<int> threads;
  DeviceKind device = DeviceKind::cpu;
  std::optional<Isa> isa;
  double rank_timeout_s = 600;
  // The file for the trace, or empty for the table alone.
  std::optional<std::string> profile;

  void add_to(Flags& flags);
  void add_profile_to(Flags& flags);
  std::chrono::milliseconds rank_timeout() const;
};

}  // namespace shardlm
