#include "cli/rank.h"

#include <unistd.h>

#include <algorithm>

#include "cli/auto_split.h"
#include "cli/host_cpus.h"
#include "cli/profile_report.h"
#include "comm/exchange.h"
#include "comm/profiled.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"
#include "launch/output.h"

namespace shardlm {
namespace {

// Threads that start later inherit the binding to the rank's nodes.
Placement place(Communicator& communicator, const JobFlags& job) {
  // A GPU's rank only queues kernels, and its driver's threads should be free to move.
  if (job.device == DeviceKind::cuda) return {};
  const HostCpus host;
  const auto everyones = all_gather_sequences(communicator, host.allowed_cores());
  std::vector<std::vector<Core>> allowed;
  for (const int rank : ranks_on_own_host(communicator)) {
    allowed.push_back(everyones[rank]);
  }
  const int local_rank = local_rank_of(communicator);
  Placement placement = place_rank(allowed, local_rank, cpu_quota(), job.threads);
  if (!host.bind_to_nodes(placement.nodes) && local_rank == 0 && isatty(STDERR_FILENO) != 0) {
    print_log("note: binding to NUMA nodes is not permitted here; the kernel places the memory\n");
  }
  return placement;
}

// Ranks give the same bits only if they run the same kernels.
Isa best_common_isa(Communicator& communicator) {
  return std::ranges::min(all_gather_values(communicator, supported_isas().back()));
}

// Rank 0 may still be writing to a slow reader, and the others wait for that with no deadline.
void meet(Communicator& communicator) {
  communicator.broadcast_when_ready({}, 0);
  communicator.barrier();
}

std::string run_profiled(JobCommand& command, const Rank& rank, const std::string& trace_path) {
  Communicator& communicator = rank.communicator;
  agree(communicator, [&] {
    if (communicator.rank() == 0 && !trace_path.empty()) check_trace_file(trace_path);
  });
  Profile profile(trace_path.empty() ? 0 : most_traced_calls / communicator.size());
  const std::unique_ptr<Device> device = profiled(rank.device, profile);
  const std::unique_ptr<Communicator> timed = profiled(communicator, profile);
  std::string result =
      command.run_rank({communicator.size() > 1 ? *timed : communicator, *device, rank.placement,
                        rank.shares, rank.note, rank.stages, rank.may_move_work});
  meet(communicator);
  report_profile(communicator, profile, trace_path);
  return result;
}

}  // namespace

std::string run_as_rank(JobCommand& command, Communicator& communicator, const std::string& note) {
  const JobFlags& job = command.job;
  WaitPolicy waits{.timeout = job.rank_timeout()};
  communicator.set_wait_policy(waits);

  const Placement placement = place(communicator, job);
  waits.style = placement.wait_style;
  communicator.set_wait_policy(waits);

  const CpuSettings settings{.threads = placement.threads,
                             .cores = placement.cores,
                             .wait_style = placement.wait_style,
                             .isa = job.isa.value_or(best_common_isa(communicator))};
  std::vector<double> shares;
  std::unique_ptr<Device> device;
  agree(communicator, [&] {
    shares = job.cut.shares(communicator.size());
    device = job.device == DeviceKind::cuda ? open_cuda_device(local_rank_of(communicator))
                                            : open_cpu_device(settings);
  });
  const CutFlags& cut = job.cut;
  if (cut.follows_speeds) {
    shares = time_for_shares(communicator, *device, placement.threads);
  } else if (cut.follows_nodes && cut.split.empty()) {
    // A cpuset may leave more cores on one node than on another.
    shares = all_gather_values(communicator, static_cast<double>(placement.threads));
  }
  const int stages = std::min(cut.stages, communicator.size());
  const Rank rank{communicator, *device, placement, shares, note, stages, cut.follows_speeds};
  std::string result =
      job.profile ? run_profiled(command, rank, *job.profile) : command.run_rank(rank);

  // Ending MPI has no deadline, so meet first.
  meet(communicator);
  return result;
}

}  // namespace shardlm
