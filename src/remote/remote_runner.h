// Runs requests from the supervisor, on the rank 0 of one job after another. It keeps each reply's
// tokens, so a new job reads them with the prompt and goes on from the next.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>

#include "base/wakeup.h"
#include "launch/recovery/leader_link.h"
#include "remote/messages.h"

namespace shardlm::remote {

enum class Work : uint8_t { server, printed, batch_job };

// Its calls throw the Failure that ends the command, once there is one.
class RemoteRunner final : public Runner {
 public:
  // Waits until the first job has loaded. It gives a job up for a larger one only while
  // `has_same_files`.
  RemoteRunner(LeaderLink& link, Work work, std::function<bool()> has_same_files);

  RequestId start(Request request, const Listener& listener, size_t index) override;
  bool cancel(RequestId id) override;
  void step() override;
  bool is_idle() const override { return open_.empty(); }
  void finish() override;
  RunnerMetrics metrics() const override;
  void wake() override { wakeup_.wake(); }
  // The first job's, so that no later one changes where a reply is cut.
  const EngineInfo& info() const override { return info_; }
  std::vector<RankShard> shards() const override;
  std::optional<RecoveryStatus> recovery() const override { return link_.status(); }

  // Of the latest job that has loaded.
  const std::string& describe_job() const { return latest_.description; }

 private:
  struct Open {
    Request request;
    const Listener* listener = nullptr;
    size_t index = 0;
    // As the listener last heard.
    int64_t read_tokens = 0;
    int64_t cached_tokens = 0;
  };

  bool is_time_to_regroup();
  void send_orders();
  void release_job();
  void receive();
  void greet(Greeting greeting);
  void leave_job();
  void take(Event event);
  void fail(RequestId id, const std::string& message);
  void fail_for_context(RequestId id);

  LeaderLink& link_;
  const Work work_;
  // Empty once it has failed.
  std::function<bool()> has_same_files_;
  EngineInfo info_;
  Wakeup wakeup_;
  std::map<RequestId, Open> open_;
  RequestId next_id_ = 0;

  std::shared_ptr<Channel> job_;
  // It has loaded, and has not been told to finish.
  bool takes_orders_ = false;
  std::set<RequestId> unsent_;
  std::vector<RequestId> cancels_;
  RunnerMetrics job_metrics_;
  // The counts of the jobs before it.
  RunnerMetrics earlier_;

  mutable std::mutex latest_mutex_;
  Greeting latest_;
};

}  // namespace shardlm::remote
