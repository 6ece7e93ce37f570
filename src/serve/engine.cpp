#include "serve/engine.h"

#include <fmt/format.h>
#include <algorithm>
#include <chrono>
#include <list>
#include <mutex>

#include "base/error.h"

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;

// The requests of one submit().
struct Submission {
  struct Progress {
    RequestId id = 0;
    // The prompt counts for that one alone, as in a response's usage.
    bool is_first_choice = false;
    bool has_token = false;
  };

  // Until the runner has them.
  std::vector<Request> requests;
  Listener client;
  std::weak_ptr<void> ticket;
  Clock::time_point arrival = Clock::now();
  // By index, those that have not ended.
  std::map<size_t, Progress> open;
  // What the runner calls: it keeps the accounts, then calls the client.
  Listener relay;

  double age_s() const { return std::chrono::duration<double>(Clock::now() - arrival).count(); }
};

}  // namespace

class Engine::State {
 public:
  explicit State(Runner& working) : runner(working) { read_gauges(); }

  void queue(Submission submission) {
    const int64_t count = std::ssize(submission.requests);
    int64_t prompt_tokens = 0;
    for (const Request& request : submission.requests) {
      const bool is_first_choice = request.sampling.choice == 0;
      submission.open.emplace(submission.open.size(),
                              Submission::Progress{.is_first_choice = is_first_choice});
      if (is_first_choice) prompt_tokens += std::ssize(request.prompt);
    }
    const std::scoped_lock lock(mutex_);
    if (is_draining_ || open_requests_ + count > max_open_requests) {
      metrics_.refused += count;
      if (is_draining_) throw Unavailable("the server is shutting down");
      throw Unavailable(
          fmt::format("the server has {} requests open, and takes at most {}; try again later",
                      open_requests_, max_open_requests));
    }
    open_requests_ += count;
    metrics_.prompt_tokens += prompt_tokens;
    inbox_.push_back(std::move(submission));
    runner.wake();
  }

  void drain() {
    const std::scoped_lock lock(mutex_);
    is_draining_ = true;
    runner.wake();
  }

  bool is_draining() const {
    const std::scoped_lock lock(mutex_);
    return is_draining_;
  }

  void run() {
    try {
      while (take_inbox() || !started_.empty()) {
        start_arrivals();
        cancel_abandoned();
        forget_ended();
        read_gauges();
        // The wake that told of the end may have been used up.
        if (started_.empty() && is_draining()) continue;
        runner.step();
        forget_ended();
        read_gauges();
      }
    } catch (const std::exception& error) {
      fail_all(fmt::format("the engine failed: {}", error.what()));
      throw;
    }
    runner.finish();
  }

  Metrics metrics() const {
    const std::scoped_lock lock(mutex_);
    Metrics metrics = metrics_;
    metrics.runner.running = std::min(metrics.runner.running, open_requests_);
    metrics.waiting = open_requests_ - metrics.runner.running;
    return metrics;
  }

  void count(const std::function<void(Metrics&)>& change) {
    const std::scoped_lock lock(mutex_);
    change(metrics_);
  }

  Runner& runner;

 private:
  // Returns false if no more will come.
  bool take_inbox() {
    const std::scoped_lock lock(mutex_);
    started_.splice(started_.end(), inbox_);
    return !is_draining_;
  }

  void start_arrivals() {
    for (Submission& submission : started_) {
      if (submission.requests.empty()) continue;
      submission.relay = relay_for(submission);
      ++last_group_;
      for (auto& [index, progress] : submission.open) {
        submission.requests[index].owner.group = last_group_;
        progress.id = runner.start(std::move(submission.requests[index]), submission.relay, index);
      }
      submission.requests.clear();
    }
  }

  void cancel_abandoned() {
    for (Submission& submission : started_) {
      while (!submission.open.empty() && submission.ticket.expired()) {
        const auto [index, progress] = *submission.open.begin();
        invariant(runner.cancel(progress.id), "an open request is in the runner");
        close(submission, index, &Metrics::cancelled);
      }
    }
  }

  void forget_ended() {
    started_.remove_if([](const Submission& submission) { return submission.open.empty(); });
  }

  void fail_all(const std::string& message) {
    drain();
    take_inbox();
    for (Submission& submission : started_) {
      while (!submission.open.empty()) {
        fail(submission, submission.open.begin()->first, message);
      }
    }
  }

  Listener relay_for(Submission& submission) {
    return {.on_progress = submission.client.on_progress,
            .on_read = std::bind_front(&State::pass_read, this, std::ref(submission)),
            .on_prompt = submission.client.on_prompt,
            .on_token = std::bind_front(&State::pass_token, this, std::ref(submission)),
            .on_finish = std::bind_front(&State::finish, this, std::ref(submission)),
            .on_error = std::bind_front(&State::fail, this, std::ref(submission))};
  }

  void pass_read(Submission& submission, size_t index, int64_t cached_tokens) {
    if (submission.open.at(index).is_first_choice) {
      count([&](Metrics& metrics) { metrics.cached_prompt_tokens += cached_tokens; });
    }
    if (submission.client.on_read) submission.client.on_read(index, cached_tokens);
  }

  void pass_token(Submission& submission, size_t index, const ScoredToken& token,
                  std::string_view text) {
    const bool is_first = !std::exchange(submission.open.at(index).has_token, true);
    count([&](Metrics& metrics) {
      ++metrics.generated_tokens;
      if (is_first) metrics.first_token.add(submission.age_s());
    });
    if (submission.client.on_token) submission.client.on_token(index, token, text);
  }

  void finish(Submission& submission, size_t index, Completion completion) {
    count([&](Metrics& metrics) {
      metrics.duration.add(submission.age_s());
      metrics.drafted_tokens += completion.drafted;
      metrics.accepted_tokens += completion.accepted;
    });
    const bool stopped = completion.finish_reason == FinishReason::stop;
    close(submission, index, stopped ? &Metrics::stopped : &Metrics::cut_short);
    submission.client.on_finish(index, std::move(completion));
  }

  void fail(Submission& submission, size_t index, const std::string& message) {
    close(submission, index, &Metrics::failed);
    if (submission.client.on_error) submission.client.on_error(index, message);
  }

  void close(Submission& submission, size_t index, int64_t Metrics::* outcome) {
    submission.open.erase(index);
    read_gauges();
    const std::scoped_lock lock(mutex_);
    --open_requests_;
    ++(metrics_.*outcome);
  }

  void read_gauges() {
    count([gauges = runner.metrics()](Metrics& metrics) { metrics.runner = gauges; });
  }

  // Only run()'s thread touches these.
  std::list<Submission> started_;
  int64_t last_group_ = 0;

  mutable std::mutex mutex_;
  std::list<Submission> inbox_;
  int64_t open_requests_ = 0;
  bool is_draining_ = false;
  Metrics metrics_;
};

Engine::Engine(Runner& runner) : state_(std::make_unique<State>(runner)) {}

Engine::~Engine() = default;

Ticket Engine::submit(std::vector<Request> requests, Listener listener) {
  if (std::ssize(requests) > max_open_requests) {
    throw InputError("this asks for {} replies, and the most at a time is {}; send it in parts",
                     requests.size(), max_open_requests);
  }
  for (const Request& request : requests) {
    check_request(request, info().vocabulary, info().context);
  }
  Ticket ticket = std::make_shared<bool>();
  state_->queue({.requests = std::move(requests), .client = std::move(listener), .ticket = ticket});
  return ticket;
}

void Engine::drain() {
  state_->drain();
}

bool Engine::is_draining() const {
  return state_->is_draining();
}

void Engine::run() {
  state_->run();
}

const Runner& Engine::runner() const {
  return state_->runner;
}

void Engine::count_response(std::string_view route, int status, bool was_invalid) {
  state_->count([&](Metrics& metrics) {
    ++metrics.responses[{std::string(route), status}];
    if (was_invalid) ++metrics.invalid;
  });
}

std::string Engine::metrics() const {
  return prometheus_text(state_->metrics(), runner().recovery());
}

}  // namespace shardlm
