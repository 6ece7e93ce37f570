// One rank's membership of a job that the caller started: its communicator and its device.
#pragma once

#include <mpi.h>

#include <shardlm/ranks.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "device/device.h"

namespace shardlm::v1 {

// Throws InputError unless MPI is running and `communicator` is one group of ranks.
std::unique_ptr<Communicator> join(MPI_Comm communicator, const RankSettings& settings);

bool is_mpi_running();

// The rest are collective, and throw on every rank alike.

struct Member {
  Member(Communicator& ranks, const RankSettings& settings);

  Communicator& communicator;
  std::unique_ptr<Device> device;
  std::vector<double> shares;
};

// `settings` is a text that names them all. Throws InputError unless it is the same as rank 0's.
void check_same_settings(Communicator& communicator, const std::string& settings);

// Each host finds or downloads the model for itself, but no weights if `vet_config` throws.
std::filesystem::path find_model_together(
    Communicator& communicator, const std::string& model,
    const std::function<void(const std::filesystem::path&)>& vet_config);

}  // namespace shardlm::v1
