#include "runtime/rank.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/integers.h"
#include "comm/exchange.h"
#include "device/cuda/cuda_device.h"
#include "runtime/auto_split.h"
#include "runtime/host_cpus.h"

namespace shardlm {
namespace {

Placement place(Communicator& communicator, const ComputeSettings& compute,
                const Console& console) {
  // A GPU's rank only queues kernels, and its driver's threads should be free to move.
  if (compute.device == DeviceKind::cuda) return {};
  if (!compute.is_placed) return {.threads = compute.threads.value_or(1)};
  const HostCpus host;
  const auto everyones = all_gather_sequences(communicator, host.allowed_cores());
  std::vector<std::vector<Core>> allowed;
  for (const int rank : ranks_on_own_host(communicator)) {
    allowed.push_back(everyones[rank]);
  }
  const int local_rank = local_rank_of(communicator);
  Placement placement = place_rank(allowed, local_rank, cpu_quota(), compute.threads);
  if (!host.bind_to_nodes(placement.nodes) && local_rank == 0 && console.is_terminal) {
    console.note("binding to NUMA nodes is not permitted here; the kernel places the memory");
  }
  return placement;
}

}  // namespace

std::optional<int> CutSettings::rank_count() const {
  if (split.empty()) return ranks;
  if (split.size() > max_ranks) {
    throw InputError("--split has {} shares, but there can be at most {} ranks", split.size(),
                     max_ranks);
  }
  return static_cast<int>(shares(ranks.value_or(static_cast<int>(split.size()))).size());
}

std::vector<double> CutSettings::shares(int rank_count) const {
  if (stages > rank_count && !allows_fewer_stages) {
    throw InputError(
        "--stages {} needs a rank for each stage, but there {} {}. Give more --ranks, or fewer "
        "--stages",
        stages, rank_count == 1 ? "is" : "are", rank_count);
  }
  if (split.empty()) return std::vector<double>(rank_count, 1.0);
  if (std::ssize(split) != rank_count) {
    throw InputError("--split needs one share for each rank: expected {}, not {}", rank_count,
                     split.size());
  }
  return split;
}

CutSettings CutSettings::narrowed(std::span<const int> places, int full_ranks) const {
  CutSettings cut = *this;
  cut.ranks = static_cast<int>(places.size());
  cut.stages = static_cast<int>(divide_up(stages * std::ssize(places), full_ranks));
  if (split.empty()) return cut;
  cut.split.clear();
  for (const int place : places) {
    cut.split.push_back(split.at(place));
  }
  return cut;
}

std::chrono::milliseconds ComputeSettings::rank_timeout() const {
  return std::chrono::round<std::chrono::milliseconds>(
      std::chrono::duration<double>(rank_timeout_s));
}

OpenedRank open_rank(Communicator& communicator, const CutSettings& cut,
                     const ComputeSettings& compute, const Console& console) {
  communicator.set_wait_policy({.timeout = compute.rank_timeout()});
  const Placement placement = place(communicator, compute, console);
  communicator.set_wait_policy({placement.wait_style, compute.rank_timeout()});

  // Ranks give the same bits only if they share an arithmetic.
  const Arithmetic own = arithmetic_of(supported_isas().back());
  const Arithmetic common =
      compute.arithmetic.value_or(std::ranges::min(all_gather_values(communicator, own)));
  std::vector<double> shares;
  std::unique_ptr<Device> device;
  agree(communicator, [&] {
    shares = cut.shares(communicator.size());
    if (own < common) throw InputError("this processor cannot give the bits of the job so far");
    device = compute.device == DeviceKind::cuda
                 ? open_cuda_device(local_rank_of(communicator))
                 : open_cpu_device({placement.threads, placement.cores, placement.wait_style,
                                    compute.isa.value_or(best_isa_for(common))});
  });
  Rank rank{.communicator = communicator,
            .device = *device,
            .placement = placement,
            .shares = shares,
            .stages = std::min(cut.stages, communicator.size()),
            .may_move_work = cut.follows_speeds,
            .console = console};
  if (cut.follows_speeds) {
    rank.shares = time_for_shares(rank);
  } else if (cut.follows_nodes && cut.split.empty()) {
    // A cpuset may leave more cores on one node than on another.
    rank.shares = all_gather_values(communicator, static_cast<double>(placement.threads));
  }
  return {std::move(device), std::move(rank), common};
}

void meet(Communicator& communicator) {
  communicator.broadcast_when_ready({}, 0);
  communicator.barrier();
}

}  // namespace shardlm
