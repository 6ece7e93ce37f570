// The program's frame around a subcommand that does what no real one does on request: it shows
// what each rank was given, and fails or stalls on chosen ranks.
#include <mpi.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <iterator>
#include <optional>
#include <stdexcept>

#include "base/error.h"
#include "cli/program.h"
#include "comm/exchange.h"
#include "launch/output.h"

namespace shardlm {
namespace {

// As JSON: what was decided, and what the kernel then says of this thread.
std::string describe_placement(const Rank& rank) {
  cpu_set_t affinity{};
  sched_getaffinity(0, sizeof(affinity), &affinity);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &affinity)) cpus.push_back(cpu);
  }
  std::string address;
  std::string policy;
  std::ifstream("/proc/self/numa_maps") >> address >> policy;
  return fmt::format(R"({{"share": {}, "cores": {}, "nodes": {}, "cpus": {}, "policy": "{}"}})"
                     "\n",
                     rank.shares[rank.communicator.rank()], rank.placement.cores,
                     rank.placement.nodes, cpus, policy);
}

// Kills one rank. The others, which share its kernel, return as soon as it is gone.
void lose(Communicator& ranks, int lost) {
  const pid_t process = all_gather_values(ranks, getpid()).at(lost);
  // The same on x86-64 and Arm, and newer than the headers of our glibc.
  constexpr int pidfd_open_call = 434;
  pollfd end{.fd = static_cast<int>(syscall(pidfd_open_call, process, 0)), .events = POLLIN};
  ranks.barrier();
  if (ranks.rank() == lost) raise(SIGKILL);
  TEMP_FAILURE_RETRY(poll(&end, 1, -1));
}

class Probe final : public JobCommand {
 public:
  Usage usage() const override { return {"probe", "Exercises the frame", "cli_tool probe"}; }

  void add_flags(Flags& flags) override {
    job.add_to(flags);
    flags.add_text({"--do", "ACTION", "What the chosen ranks do"}, action_);
    flags.add_numbers({"--on", "RANKS", "The chosen ranks"}, chosen_, {0, max_ranks});
    flags.add_number({"--lose", "RANK", "A rank that is killed first"}, lost_, {0, max_ranks});
    flags.add_text({"--text", "TEXT", "What to print, or the file to copy"}, text_);
    flags.add_numbers({"--rank-counts", "N,...", "A job for each"}, rank_counts_, {1, max_ranks});
  }

  void run(Launcher& launcher) override {
    const std::string note(1'000'000, 'n');
    if (rank_counts_.empty()) launcher.run_job(*this, note);
    for (const int ranks : rank_counts_) {
      print_output(launcher.run_fresh_job(*this, note, ranks));
    }
  }

  std::string run_rank(const Rank& rank) override {
    Communicator& ranks = rank.communicator;
    const std::string own = action_ == "place"
                                ? describe_placement(rank)
                                : fmt::format("{} {} {} {}\n", getpid(), rank.shares[ranks.rank()],
                                              rank.placement.threads, rank.placement.cores.size());
    std::string lines;
    for (const std::string& line : all_gather_sequences(ranks, own)) {
      lines += line;
    }
    if (ranks.rank() == 0 && (action_ == "describe" || action_ == "place" || action_ == "stall"))
      print_output(lines);
    if (lost_) lose(ranks, *lost_);
    if (std::ranges::count(chosen_, ranks.rank()) != 0) act(ranks.rank());
    ranks.barrier();
    return fmt::format("{} ranks got {} bytes\n", ranks.size(), rank.note.size());
  }

 private:
  void act(int rank) const {
    if (action_ == "refuse") throw InputError("bad input on\nrank {}", rank);
    if (action_ == "fail") throw std::runtime_error("it broke");
    if (action_ == "print") print_output(text_);
    if (action_ == "copy") {
      std::ifstream file(text_);
      print_output(std::string(std::istreambuf_iterator<char>(file), {}));
    }
    while (action_ == "stall") {
      pause();
    }
  }

  std::string action_;
  std::vector<int> chosen_{0};
  std::optional<int> lost_;
  std::string text_;
  std::vector<int> rank_counts_;
};

// The second of two ranks, from another release: all releases open with these two gathers.
int answer_handshake(const char* version) {
  MPI_Init(nullptr, nullptr);
  for (const std::string_view text : {version, "elsewhere"}) {
    std::array<char, 256> slots{};
    text.copy(&slots[128], 127);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_CHAR, slots.data(), 128, MPI_CHAR, MPI_COMM_WORLD);
  }
  MPI_Finalize();
  return 0;
}

}  // namespace
}  // namespace shardlm

int main(int argc, char** argv) {
  if (argc == 3 && std::string_view(argv[1]) == "--as-version") {
    return shardlm::answer_handshake(argv[2]);
  }
  shardlm::Commands commands;
  commands.push_back(std::make_unique<shardlm::Probe>());
  return shardlm::run_program(commands, {argv + 1, argv + argc});
}
