// Plain MPI in a fixed form, so that unlike versions understand each other.
#include <mpi.h>

#include <fmt/format.h>
#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/host_name.h"
#include "base/version.h"
#include "comm/mpi/mpi_group.h"
#include "launch/failure.h"
#include "launch/outside/outside.h"
#include "launch/watch/channel.h"

namespace shardlm {
namespace {

constexpr int slot_bytes = 128;

// Each rank's text, cut to a fixed size.
std::vector<std::string> gather_texts(const std::string& own) {
  int ranks = 0;
  check_mpi(MPI_Comm_size(MPI_COMM_WORLD, &ranks));
  using Slot = std::array<char, slot_bytes>;
  Slot slot{};
  own.copy(slot.data(), slot.size() - 1);
  std::vector<Slot> slots(ranks);
  check_mpi(MPI_Allgather(slot.data(), slot_bytes, MPI_CHAR, slots.data(), slot_bytes, MPI_CHAR,
                          MPI_COMM_WORLD));
  std::vector<std::string> texts(ranks);
  std::ranges::transform(slots, texts.begin(), [](const Slot& each) { return each.data(); });
  return texts;
}

std::vector<std::string> arguments_of_rank_0(const std::vector<std::string>& own) {
  std::string text = join_fields(own);
  auto size = static_cast<int>(text.size());
  check_mpi(MPI_Bcast(&size, 1, MPI_INT, 0, MPI_COMM_WORLD));
  text.resize(size);
  check_mpi(MPI_Bcast(text.data(), size, MPI_CHAR, 0, MPI_COMM_WORLD));
  return split_fields(text);
}

using ValuesByFlag = std::map<std::string, std::vector<std::string>>;

ValuesByFlag values_by_flag(const std::vector<std::string>& arguments,
                            const std::vector<std::string>& left_out) {
  ValuesByFlag values;
  std::string flag = "the subcommand";
  for (const std::string& argument : arguments) {
    if (!argument.starts_with("--")) {
      values[flag].push_back(argument);
      continue;
    }
    const size_t sign = argument.find('=');
    flag = argument.substr(0, sign);
    values.try_emplace(flag);
    if (sign != std::string::npos) values[flag].push_back(argument.substr(sign + 1));
  }
  for (const std::string& name : left_out) {
    values.erase(name);
  }
  return values;
}

// By its name alone, as a value may be a secret. Empty if there is none.
std::string first_difference(const ValuesByFlag& left, const ValuesByFlag& right) {
  ValuesByFlag unlike;
  std::ranges::set_symmetric_difference(left, right, std::inserter(unlike, unlike.end()));
  return unlike.empty() ? "" : unlike.rbegin()->first;
}

}  // namespace

std::vector<std::string> shake_hands(const std::vector<std::string>& arguments,
                                     const std::vector<std::string>& per_rank_flags) {
  const std::vector<std::string> versions = gather_texts(std::string(program_version()));
  std::vector<std::string> hosts = gather_texts(own_host_name());
  const auto name_of = [&](size_t rank) { return rank_name(static_cast<int>(rank), hosts[rank]); };
  for (size_t rank = 1; rank < versions.size(); ++rank) {
    if (versions[rank] == versions.front()) continue;
    throw InputError("{} is shardlm {}, but {} is {}. Install one version everywhere",
                     name_of(rank), versions[rank], name_of(0), versions.front());
  }

  const std::vector<std::string> differences = gather_texts(
      first_difference(values_by_flag(arguments, per_rank_flags),
                       values_by_flag(arguments_of_rank_0(arguments), per_rank_flags)));
  for (size_t rank = 1; rank < differences.size(); ++rank) {
    if (differences[rank].empty()) continue;
    throw InputError("{} and {} differ in {}. Give every rank the same arguments", name_of(0),
                     name_of(rank), differences[rank]);
  }
  return hosts;
}

}  // namespace shardlm
