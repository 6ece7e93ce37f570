#include "api/member.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <exception>

#include "api/boundary.h"
#include "comm/exchange.h"
#include "comm/mpi/mpi_communicator.h"
#include "comm/mpi/mpi_group.h"
#include "device/cpu/cpu_device.h"
#include "device/cuda/cuda_device.h"
#include "formats/hub/hub.h"
#include "model/adapters/adapter.h"

namespace shardlm::v1 {
namespace {

constexpr std::chrono::seconds shortest_timeout{1};
constexpr std::chrono::seconds longest_timeout{10'000'000};

std::vector<double> shares_of(const RankSettings& settings, int ranks) {
  if (settings.shares.empty()) return std::vector<double>(ranks, 1.0);
  if (std::ssize(settings.shares) != ranks) {
    throw shardlm::InputError("shares needs one for each rank: expected {}, not {}", ranks,
                              settings.shares.size());
  }
  for (const double share : settings.shares) {
    check_range("a share", share, 1e-6, 1e6);
  }
  return settings.shares;
}

}  // namespace

bool is_mpi_running() {
  int has_started = 0;
  int has_ended = 0;
  MPI_Initialized(&has_started);
  MPI_Finalized(&has_ended);
  return has_started != 0 && has_ended == 0;
}

std::unique_ptr<Communicator> join(MPI_Comm communicator, const RankSettings& settings) {
  if (!is_mpi_running())
    throw shardlm::InputError("MPI is not running; call MPI_Init_thread first");
  if (communicator == MPI_COMM_NULL) throw shardlm::InputError("the communicator is MPI_COMM_NULL");
  int has_two_groups = 0;
  check_mpi(MPI_Comm_test_inter(communicator, &has_two_groups));
  if (has_two_groups != 0) {
    throw shardlm::InputError("the communicator has two groups; use MPI_Intercomm_merge first");
  }
  // A timeout out of range is refused once the ranks can agree on that.
  return mpi_communicator(
      communicator, {.timeout = std::clamp(settings.timeout, shortest_timeout, longest_timeout)});
}

Member::Member(Communicator& ranks, const RankSettings& settings) : communicator(ranks) {
  // Ranks give the same bits only if they run the same kernels.
  const Isa isa = std::ranges::min(all_gather_values(ranks, supported_isas().back()));
  agree(ranks, [&] {
    check_range("threads", settings.threads, 1, 1024);
    check_range("timeout", settings.timeout.count(), shortest_timeout.count(),
                longest_timeout.count());
    shares = shares_of(settings, ranks.size());
    device = settings.device == DeviceKind::cuda
                 ? open_cuda_device(local_rank_of(ranks))
                 : open_cpu_device({.threads = settings.threads, .isa = isa});
  });
  check_same_settings(ranks, fmt::format("shares {}, device {}", fmt::join(shares, ":"),
                                         device->is_host() ? "cpu" : "cuda"));
}

void check_same_settings(Communicator& communicator, const std::string& settings) {
  const std::vector<std::string> everyones = all_gather_sequences(communicator, settings);
  for (int rank = 1; rank < communicator.size(); ++rank) {
    if (everyones[rank] == everyones[0]) continue;
    throw AgreedInputError("the ranks' settings must agree, but rank 0 has {}; rank {} has {}",
                           everyones[0], rank, everyones[rank]);
  }
}

std::filesystem::path find_model_together(
    Communicator& communicator, const std::string& model,
    const std::function<void(const std::filesystem::path&)>& vet_config) {
  std::filesystem::path folder;
  std::exception_ptr failure;
  try {
    if (model.empty()) throw shardlm::InputError("model is empty; name a folder or a hub id");
    folder =
        find_model({.model = model, .vet_config = vet_config}, HubSettings::from_environment());
    refuse_adapter_as_model(folder);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  // A download may take longer than any deadline.
  wait_for_hosts(communicator);
  agree(communicator, [&] {
    if (failure) std::rethrow_exception(failure);
  });
  return folder;
}

}  // namespace shardlm::v1
