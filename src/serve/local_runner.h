// Runs requests on rank 0's decoder, with the prefix cache's work on the disk between its steps.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <string_view>

#include "base/wakeup.h"
#include "infer/generator.h"
#include "serve/reading_progress.h"
#include "serve/runner.h"

namespace shardlm::serve {

class PrefixStore;

class LocalRunner final : public Runner {
 public:
  // Each may be null.
  struct Helpers {
    PrefixStore* prefixes = nullptr;
    // Gets lines on the reading of long prompts, and must not wait.
    std::function<void(std::string_view)> log;
  };

  LocalRunner(Generator& generator, Helpers helpers);

  RequestId start(Request request, const Listener& listener, size_t index) override;
  bool cancel(RequestId id) override;
  void step() override;
  bool is_idle() const override { return held_.empty() && generator_.is_idle(); }
  void finish() override;
  RunnerMetrics metrics() const override;
  void wake() override { wakeup_.wake(); }
  const EngineInfo& info() const override { return info_; }
  std::vector<RankShard> shards() const override { return shards_; }

 private:
  using Clock = std::chrono::steady_clock;

  // A request that waits for what the disk has of its prompt.
  struct Held {
    RequestId id = 0;
    Request request;
    const Listener* listener = nullptr;
    size_t index = 0;
    std::shared_ptr<void> wanted = std::make_shared<bool>();
    std::optional<std::weak_ptr<void>> load;
  };

  bool has_prefix_work() const;
  void release_held();
  void step_model();

  Generator& generator_;
  const Helpers helpers_;
  const EngineInfo info_;
  const std::vector<RankShard> shards_;
  Wakeup wakeup_;
  std::list<Held> held_;
  int64_t steps_ = 0;
  Clock::duration last_step_{};
  ReadingProgress progress_;
};

}  // namespace shardlm::serve
