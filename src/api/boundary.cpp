#include "api/boundary.h"

#include <fmt/ranges.h>
#include <algorithm>
#include <new>

#include "comm/exchange.h"
#include "comm/mpi/mpi_communicator.h"
#include "comm/mpi/mpi_group.h"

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

bool is_shared_error(const Communicator* ranks) {
  try {
    throw;
  } catch (const AgreedInputError&) {
    return true;
  } catch (const AgreedFailure&) {
    return true;
  } catch (const shardlm::InputError&) {
    return ranks == nullptr || ranks->size() == 1;
  } catch (...) {
    return false;
  }
}

std::exception_ptr public_error(const Communicator* ranks) {
  try {
    throw;
  } catch (const shardlm::InputError& error) {
    if (is_shared_error(ranks)) return std::make_exception_ptr(InputError(error.what()));
    return std::make_exception_ptr(Error(error.what()));
  } catch (const std::bad_alloc&) {
    return std::make_exception_ptr(Error("out of memory"));
  } catch (const std::exception& error) {
    return std::make_exception_ptr(Error(error.what()));
  }
}

void call_back(std::string_view name, const std::function<void()>& callback) {
  try {
    callback();
  } catch (const std::exception& error) {
    throw AgreedFailure(fmt::format("{} threw: {}", name, error.what()));
  } catch (...) {
    throw AgreedFailure(fmt::format("{} threw", name));
  }
}

void check_range(std::string_view name, double value, double least, double most) {
  if (value >= least && value <= most) return;
  throw shardlm::InputError("{} must be from {} to {}, not {}", name, least, most, value);
}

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

OpenedRank open_rank(Communicator& communicator, const RankSettings& settings) {
  CutSettings cut;
  agree(communicator, [&] {
    check_range("threads", settings.threads, 1, max_threads);
    check_range("timeout", settings.timeout.count(), shortest_timeout.count(),
                longest_timeout.count());
    cut.split = shares_of(settings, communicator.size());
  });
  const ComputeSettings compute{
      .threads = settings.place ? std::nullopt : std::optional(settings.threads),
      .device = settings.device == DeviceKind::cuda ? shardlm::DeviceKind::cuda
                                                    : shardlm::DeviceKind::cpu,
      .rank_timeout_s = static_cast<double>(settings.timeout.count()),
      .is_placed = settings.place};
  check_same_settings(communicator,
                      fmt::format("shares {}, device {}, place {}", fmt::join(cut.split, ":"),
                                  name_of(compute.device), settings.place));
  Console console;
  if (settings.on_notice) {
    console.log = [tell = settings.on_notice](std::string_view line) {
      tell(line.substr(0, line.size() - 1));
    };
  }
  return shardlm::open_rank(communicator, cut, compute, console);
}

void check_same_settings(Communicator& communicator, const std::string& settings) {
  const std::vector<std::string> everyones = all_gather_sequences(communicator, settings);
  for (int rank = 1; rank < communicator.size(); ++rank) {
    if (everyones[rank] == everyones[0]) continue;
    throw AgreedInputError("the ranks' settings must agree, but rank 0 has {}; rank {} has {}",
                           everyones[0], rank, everyones[rank]);
  }
}

void agree_after_download(Communicator& communicator, const std::function<void()>& work) {
  std::exception_ptr failure;
  try {
    work();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  wait_for_hosts(communicator);
  agree(communicator, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

}  // namespace shardlm::v1
