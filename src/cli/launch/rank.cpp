#include "cli/launch/rank.h"

#include <algorithm>

#include "cli/host_cpus.h"
#include "comm/exchange.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"

namespace shardlm {
namespace {

Placement place(Communicator& communicator, const JobFlags& job) {
  // A GPU's rank only queues kernels, and its driver's threads should be free to move.
  if (job.device == DeviceKind::cuda) return {};
  const auto everyones = all_gather_sequences(communicator, allowed_cores());
  std::vector<std::vector<Core>> allowed;
  for (const int rank : ranks_on_own_host(communicator)) {
    allowed.push_back(everyones[rank]);
  }
  return place_rank(allowed, local_rank_of(communicator), cpu_quota(), job.threads);
}

// Ranks give the same bits only if they run the same kernels.
Isa best_common_isa(Communicator& communicator) {
  return std::ranges::min(all_gather_values(communicator, supported_isas().back()));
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
  std::string result = command.run_rank({communicator, *device, placement, shares, note});

  // Rank 0 may still be writing to a slow reader. Ending MPI has no deadline, so meet first.
  communicator.broadcast_when_ready({}, 0);
  communicator.barrier();
  return result;
}

}  // namespace shardlm
