// Takes one rank from its communicator to its cores, instruction set, device and share of the work.
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "comm/communicator.h"
#include "device/cpu/cpu_device.h"
#include "runtime/console.h"
#include "runtime/placement.h"

namespace shardlm {

constexpr int max_ranks = 1024;
constexpr int max_threads = 1024;

// How the work is cut.
struct CutSettings {
  std::optional<int> ranks;
  // --ranks auto, which sets `ranks` for this host.
  bool follows_nodes = false;
  std::vector<double> split;
  // --split auto, which leaves `split` empty.
  bool follows_speeds = false;
  int stages = 1;
  // For a series of rank counts: one too small for `stages` has a stage for each rank.
  bool allows_fewer_stages = false;

  // The count that these ask for, if any. Throws InputError if they disagree.
  std::optional<int> rank_count() const;

  // Each rank's share of the work. Throws InputError unless --split has that many, and
  // every stage gets a rank.
  std::vector<double> shares(int rank_count) const;

  // For a job of only those `places` of `full_ranks`. Each keeps its share, and a stage its size.
  CutSettings narrowed(std::span<const int> places, int full_ranks) const;
};

enum class DeviceKind { cpu, cuda };

constexpr std::string_view name_of(DeviceKind kind) {
  return kind == DeviceKind::cpu ? "cpu" : "cuda";
}

// What a rank computes with.
struct ComputeSettings {
  // Unset: the rank's part of its host's cores.
  std::optional<int> threads;
  DeviceKind device = DeviceKind::cpu;
  std::optional<Isa> isa;
  // That of an earlier job, whose bits this one must give.
  std::optional<Arithmetic> arithmetic;
  double rank_timeout_s = 600;
  // If not, no thread is bound, and there is one unless `threads` is set.
  bool is_placed = true;

  std::chrono::milliseconds rank_timeout() const;
};

struct Rank {
  Communicator& communicator;
  Device& device;
  Placement placement;
  // Each rank's share of the work.
  std::vector<double> shares;
  int stages = 1;
  // --split auto: the shares follow the ranks' speeds, and may yet be changed to fit their memory.
  bool may_move_work = false;
  Console console;
  // From the process that started the job.
  std::string note;
  // The job lacks ranks that were lost, so its cut is not worth a place in the weight cache.
  bool is_stopgap = false;

  bool is_first() const { return communicator.rank() == 0; }
  // Rank 0's progress stands for the job's.
  OnProgress show_progress() const { return is_first() ? console.show_progress() : nullptr; }
};

struct OpenedRank {
  std::unique_ptr<Device> device;
  Rank rank;
  // What the ranks share, unless ComputeSettings::isa chose another.
  Arithmetic arithmetic;
};

// Collective. Placement binds the calling thread, and so the threads that it starts later.
OpenedRank open_rank(Communicator& communicator, const CutSettings& cut,
                     const ComputeSettings& compute, const Console& console);

// Collective. Rank 0 may still be writing to a slow reader, and the others wait with no deadline.
void meet(Communicator& communicator);

}  // namespace shardlm
