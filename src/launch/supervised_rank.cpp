#include "launch/supervised_rank.h"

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
#include "launch/awake_clock.h"
#include "launch/failure.h"
#include "launch/gate.h"
#include "launch/last_resort.h"
#include "launch/lifeline.h"
#include "launch/mpi_runtime.h"
#include "launch/network.h"
#include "launch/output.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using Kind = Message::Kind;

// For a supervisor that is suspended. One that has ended is noticed at once.
constexpr auto orders_patience = 24h;
constexpr auto calling_patience = 30s;

void obey(const Program& program, const Line& line, const Message& message) {
  if (message.kind == Kind::suspend) raise(SIGSTOP);
  if (message.kind == Kind::terminate) kill(getpid(), SIGTERM);
  if (message.kind == Kind::ending) program.fail_requests(message.text);
  if (message.kind == Kind::resume || message.kind == Kind::ending) line.send({message.kind});
}

// Whatever the main thread is doing, the rank shows that it lives, and ends with its supervisor.
void tend(const Program& program, const std::shared_ptr<Line>& line,
          std::chrono::milliseconds interval, const std::future<void>& mpi_started) {
  line->wake_on_news();
  const Poller poller;
  poller.add(line->descriptor());
  do {
    while (const std::optional<Message> message = line->next()) {
      obey(program, *line, *message);
    }
    line->send_beat();
  } while (!poller.next_ready(interval) || line->read_some());
  // Ranks that end half-way through MPI's start could leave its shared memory behind.
  mpi_started.wait_for(1s);
  unlink_mpi_memory(getpid());
  _exit(exit_failure);
}

void forward_lines(const std::shared_ptr<const Line>& line, const Descriptor& source) {
  std::string text;
  std::array<char, 4096> block{};
  while (true) {
    const ssize_t size = TEMP_FAILURE_RETRY(read(source.number(), block.data(), block.size()));
    if (size <= 0) return;
    text.append(block.data(), size);
    for (size_t end = text.find('\n'); end != std::string::npos; end = text.find('\n')) {
      line->send({Kind::log, 0, text.substr(0, end)});
      text.erase(0, end + 1);
    }
  }
}

// Of a rank on another host, the user sees only the log.
void forward_log(const std::shared_ptr<const Line>& line) {
  silence(STDIN_FILENO);
  silence(STDOUT_FILENO);
  std::array<int, 2> ends{};
  check_system(pipe2(ends.data(), O_CLOEXEC), "create a pipe");
  const Descriptor sink(ends[1]);
  check_system(dup2(sink.number(), STDERR_FILENO), "forward the log");
  std::thread(forward_lines, line, Descriptor(ends[0])).detach();
}

void adopt_streams(std::vector<Descriptor> streams, int rank) {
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

// `host` is empty on the user's own. `streams` are there only then.
int carry_out(const Program& program, const Orders& orders, const std::shared_ptr<Line>& line,
              const std::string& host, std::vector<Descriptor> streams) {
  std::promise<void> mpi_started;
  std::unique_ptr<Communicator> world;
  std::string result;
  const HostSettings flags = program.parse(orders.arguments).value();
  if (!host.empty()) break_when_cut_off(*line, flags.host_timeout());
  set_last_resort([line](const Failure& failure) {
    line->send({Kind::failed, failure.exit_code(), failure.what()});
    // The supervisor ends us, and mpiexec has no death to report.
    std::this_thread::sleep_for(5s);
  });
  std::thread tender;
  const auto start_tending = [&] {
    if (tender.joinable()) return;
    tender = std::thread(tend, program, line, beat_interval(flags.host_timeout()),
                         mpi_started.get_future());
  };

  try {
    if (flags.interface) use_interface(*flags.interface);
    start_tending();
    world = join_ranks(orders.ranks);
    mpi_started.set_value();
    line->send({Kind::started, world->rank()});
    if (host.empty()) {
      adopt_streams(std::move(streams), world->rank());
    } else {
      forward_log(line);
    }
    result = program.run_rank(*world, orders.note);
    flush_output();
  } catch (...) {
    const bool has_peers = world && world->size() > 1;
    const Failure failure =
        current_failure(has_peers ? std::optional(world->rank()) : std::nullopt, host);
    line->send({Kind::failed, failure.exit_code(), failure.what()});
    // The others may be waiting for us, so there is no orderly way out of MPI.
    start_tending();
    tender.join();
  }

  tender.detach();
  line->send({Kind::finished, 0, world->rank() == 0 ? result : ""});
  if (orders.ranks > 1) finish_mpi(std::move(world));
  return 0;
}

}  // namespace

int run_supervised_rank(const Program& program, const std::string& lifeline_address) {
  const char* host = std::getenv(host_variable);
  // On its own host the supervisor has asked the hub, and all ranks are to see the same files.
  if (host == nullptr) setenv("HF_HUB_OFFLINE", "1", /*replace=*/1);
  std::optional<Lifeline> lifeline =
      host != nullptr ? Lifeline{call_gate(lifeline_address, host, getpid(), calling_patience)}
                      : connect_lifeline(lifeline_address);
  const std::optional<Message> orders =
      lifeline ? lifeline->line.receive(orders_patience) : std::nullopt;
  if (!orders) {
    throw Failure(exit_failure, fmt::format("{} is set, but no job is there", lifeline_variable));
  }
  return carry_out(program, Orders::from(*orders),
                   std::make_shared<Line>(std::move(lifeline->line)), host != nullptr ? host : "",
                   std::move(lifeline->streams));
}

}  // namespace shardlm
