#include "launch/supervised/rank.h"

#include <fcntl.h>
#include <unistd.h>

#include <fmt/format.h>
#include <array>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <future>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "launch/failure.h"
#include "launch/hosts/network.h"
#include "launch/output.h"
#include "launch/process/mpi_memory.h"
#include "launch/process/mpi_runtime.h"
#include "launch/recovery/rank_link.h"
#include "launch/watch/heartbeat.h"
#include "launch/watch/sockets.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

// The rank ends with its supervisor.
void run_heartbeat_thread(const Program& program, const std::shared_ptr<Channel>& channel,
                          const std::shared_ptr<RankLink>& link, std::chrono::milliseconds timeout,
                          const std::future<void>& mpi_started) {
  channel->wake_on_news();
  // A supervisor may be stopped alone, and an answer would wake a rank that is.
  run_heartbeat(
      *channel, timeout, /*expects_answers=*/false,
      [&](const Failure& failure) { program.fail_requests(failure.what()); },
      [&](bool is_wanted) { link->want_regroup(is_wanted); });
  // Ranks that end half-way through MPI's start could leave its shared memory behind.
  mpi_started.wait_for(1s);
  unlink_mpi_memory(getpid());
  _exit(exit_failure);
}

void forward_lines(const std::shared_ptr<const Channel>& channel, const Descriptor& source) {
  std::string text;
  std::array<char, 4096> block{};
  while (true) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(source.number(), block.data(), block.size()));
    if (size <= 0) return;
    text.append(block.data(), size);
    for (size_t end = text.find('\n'); end != std::string::npos; end = text.find('\n')) {
      channel->send({Kind::log, 0, text.substr(0, end)});
      text.erase(0, end + 1);
    }
  }
}

// Of a rank on another host, the user sees only the log.
void forward_log(const std::shared_ptr<const Channel>& channel) {
  silence(STDIN_FILENO);
  silence(STDOUT_FILENO);
  std::array<int, 2> ends{};
  check_system(pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  const Descriptor sink(ends[1]);
  check_system(dup2(sink.number(), STDERR_FILENO), "forward the log");
  std::thread(forward_lines, channel, Descriptor(ends[0])).detach();
}

void adopt_streams(std::vector<Descriptor> streams, int rank, RankLink* link) {
  if (rank == 0 && streams.size() > STDERR_FILENO + 1)
    link->leader.emplace(std::move(streams.back()));
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (rank == 0 || stream == STDERR_FILENO) {
      check_system(dup2(streams.at(stream).number(), stream), "take over the user's streams");
    } else {
      silence(stream);
    }
  }
}

std::unique_ptr<Communicator> join_ranks(int ranks) {
  if (ranks == 1) return single_communicator();
  if (const int joined = start_mpi(); joined != ranks) {
    throw InputError(
        "--ranks: mpiexec started {} processes, but MPI joined {}. Put the mpiexec of the MPI "
        "that shardlm was built with first on PATH",
        ranks, joined);
  }
  return open_world();
}

Kind kind_of_current_failure() {
  try {
    throw;
  } catch (const LinkError&) {
    return Kind::stranded;
  } catch (...) {
    return Kind::failed;
  }
}

}  // namespace

int run_supervised_rank(const Program& program, const std::string& address) {
  const std::string host = std::getenv(host_variable) != nullptr ? std::getenv(host_variable) : "";
  std::vector<Descriptor> streams;
  std::optional<Channel> connected =
      host.empty() ? connect_local(address, streams) : connect_tcp(address, host, getpid(), 30s);
  // So long for a supervisor that is suspended. One that has ended is noticed at once.
  const auto receive = [&] { return connected ? connected->receive(24h) : std::nullopt; };
  const std::optional<Message> arguments = receive();
  std::optional<Message> note = receive();
  std::optional<JobHistory> history;
  if (note && note->kind == Kind::history) history = history_in(*std::exchange(note, receive()));
  if (!arguments || !note) {
    throw Failure(exit_failure, fmt::format("{} is set, but no job is there", supervisor_variable));
  }
  // On its own host the supervisor has asked the hub, and all ranks are to see the same files. Nor
  // should a recovery wait for the hub, or find a newer model there.
  if (host.empty() || (history && history->has_files)) setenv("HF_HUB_OFFLINE", "1", /*replace=*/1);
  const auto channel = std::make_shared<Channel>(std::move(*connected));
  const auto link = history ? std::make_shared<RankLink>(channel, *history) : nullptr;
  const int ranks = arguments->number;
  const HostSettings settings = program.parse(split_fields(arguments->text)).value();
  if (!host.empty()) break_when_cut_off(*channel, settings.host_timeout());
  on_fatal_error([channel](const Failure& failure) {
    channel->send({Kind::failed, failure.exit_code(), failure.what()});
    // The supervisor ends us, and mpiexec has no death to report.
    std::this_thread::sleep_for(5s);
  });

  std::promise<void> mpi_started;
  std::unique_ptr<Communicator> world;
  std::string result;
  std::thread heartbeat;
  const auto start_heartbeat = [&] {
    if (heartbeat.joinable()) return;
    heartbeat = std::thread(run_heartbeat_thread, program, channel, link, settings.host_timeout(),
                            mpi_started.get_future());
  };
  try {
    if (settings.interface) use_interface(*settings.interface);
    start_heartbeat();
    world = join_ranks(ranks);
    mpi_started.set_value();
    channel->send({Kind::started, world->rank()});
    if (host.empty()) {
      adopt_streams(std::move(streams), world->rank(), link.get());
    } else {
      forward_log(channel);
    }
    result = program.run_rank(*world, note->text, link.get());
    flush_output();
  } catch (...) {
    const bool has_peers = world && world->size() > 1;
    const Failure failure =
        current_failure(has_peers ? std::optional(world->rank()) : std::nullopt, host);
    channel->send({kind_of_current_failure(), failure.exit_code(), failure.what()});
    // The others may be waiting for us, so there is no orderly way out of MPI.
    start_heartbeat();
    heartbeat.join();
  }

  heartbeat.detach();
  channel->send({Kind::finished, 0, world->rank() == 0 ? result : ""});
  if (ranks > 1) finish_mpi(std::move(world));
  return 0;
}

}  // namespace shardlm
