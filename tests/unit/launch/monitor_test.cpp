#include "launch/watch/monitor.h"

#include <gmock/gmock.h>

#include <chrono>
#include <functional>
#include <future>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "launch/watch/heartbeat.h"

namespace shardlm {
namespace {

using namespace std::chrono_literals;
using testing::StartsWith;
using Kind = Message::Kind;

// A monitor, and the other ends of its channels to three ranks that have started.
struct WatchedJob {
  explicit WatchedJob(bool is_on_rank_0, std::chrono::milliseconds timeout = 1h)
      : monitor({3, timeout, /*spans_hosts=*/true, is_on_rank_0}) {
    for (int rank = 0; rank < 3; ++rank) {
      auto [own_end, monitors_end] = channel_pair();
      monitor.add({std::move(monitors_end), "host" + std::to_string(rank), 100 + rank});
      own_end.send({Kind::started, rank});
      ranks.emplace_back(std::move(own_end));
    }
  }

  Failure failure(const std::function<void()>& on_idle = [] {}) {
    try {
      return {0, monitor.run(on_idle)};
    } catch (const Failure& cause) {
      return cause;
    }
  }

  Monitor monitor;
  std::vector<std::optional<Channel>> ranks;
};

// In a supervisor, and on rank 0.
using EitherMonitor = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(Launch, EitherMonitor, testing::Bool());

TEST_P(EitherMonitor, ReturnsTheResultOfRank0AndLetsFinishedRanksGo) {
  WatchedJob job(GetParam());
  for (int rank = 0; rank < 3; ++rank) {
    job.ranks[rank]->send({Kind::finished, 0, std::to_string(rank)});
    job.ranks[rank].reset();
  }
  EXPECT_EQ(job.monitor.run(), "0");
}

TEST_P(EitherMonitor, BlamesALostRankRatherThanTheErrorBeforeIt) {
  WatchedJob job(GetParam());
  const Failure failure = job.failure([&] {
    job.ranks[0]->send({Kind::failed, exit_failure, "MPI failed"});
    job.ranks[2].reset();
  });
  EXPECT_THAT(failure.what(), StartsWith("rank 2 on host2 (process 102) was killed"));
}

TEST_P(EitherMonitor, BlamesBadInputRatherThanTheLossAfterIt) {
  WatchedJob job(GetParam());
  const Failure failure = job.failure([&] {
    job.ranks[1]->send({Kind::failed, exit_bad_input, "no such file"});
    job.ranks[2].reset();
  });
  EXPECT_STREQ(failure.what(), "no such file");
  EXPECT_FALSE(job.monitor.have_all_refused());
}

TEST_P(EitherMonitor, NamesOnlyTheSilentRanksThatHaveNotFinished) {
  WatchedJob job(GetParam(), 10ms);
  job.ranks[0]->send({Kind::finished});
  job.ranks[2]->send({Kind::finished});
  EXPECT_THAT(job.failure().what(), StartsWith("no sign of life from rank 1 on host1 in 0.01 s"));
}

TEST_P(EitherMonitor, HasRank0TellItsClientsOfTheEnd) {
  WatchedJob job(GetParam());
  job.ranks[1].reset();
  const Failure failure = job.failure();
  std::string heard;
  auto heartbeat = std::async(std::launch::async, [&] {
    return run_heartbeat(*job.ranks[0], 1h, GetParam(),
                         [&](const Failure& cause) { heard = cause.what(); });
  });
  job.monitor.announce(failure);
  for (const Monitor::Peer& peer : job.monitor.peers()) {
    peer.channel.send({Kind::dismissed});
  }
  EXPECT_EQ(heartbeat.get(), HeartbeatEnd::dismissed);
  EXPECT_EQ(heard, failure.what());
}

TEST(Heartbeat, TellsASilentMonitorFromOneThatHasEnded) {
  auto [own_end, monitors_end] = channel_pair();
  const auto ignore = [](const Failure& /*cause*/) {};
  EXPECT_EQ(run_heartbeat(own_end, 10ms, true, ignore), HeartbeatEnd::silent);
  monitors_end = Channel(Descriptor());
  EXPECT_EQ(run_heartbeat(own_end, 1h, true, ignore), HeartbeatEnd::closed);
}

}  // namespace
}  // namespace shardlm
