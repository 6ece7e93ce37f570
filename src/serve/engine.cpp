#include "serve/engine.h"

#include <fmt/format.h>
#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>

#include "base/error.h"
#include "infer/generator.h"
#include "serve/metrics.h"
#include "serve/prefixes/store.h"
#include "serve/reading_progress.h"

namespace shardlm {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

RankShard shard_of(const ModelSpec& spec, WeightFormat format, const Partition& partition,
                   CacheSize cache) {
  const WeightLayout weights = lay_out_weights(spec, format, partition);
  RankShard shard{.layers = weights.layer_range,
                  .weights_bytes = weights.bytes,
                  .kv_cache_bytes = lay_out_kv_cache(weights, cache).bytes};
  if (partition.stage == 0) {
    shard.vocabulary_rows = weights.outer.head.outputs.share(partition.rank);
  }
  if (weights.layers.empty()) return shard;
  if (const AttentionWeights* attention = weights.first_attention()) {
    shard.query_heads = attention->query_heads;
    shard.kv_heads = attention->kv_heads;
  }
  shard.mlp_rows = weights.layers.front().mlp_hidden().share(partition.rank);
  return shard;
}

EngineInfo info_of(const TpDecoder& decoder) {
  const ModelSpec& spec = decoder.spec();
  const DecoderSettings& settings = decoder.settings();
  EngineInfo info{.vocabulary = spec.vocabulary,
                  .context = decoder.context(),
                  .layers = std::ssize(spec.layers),
                  .hidden = spec.hidden,
                  .weights = std::string(name_of(settings.format)),
                  .device = decoder.device().description()};
  for (int rank = 0; rank < std::ssize(settings.shares); ++rank) {
    info.ranks.push_back(
        shard_of(spec, settings.format, settings.partition(rank), decoder.cache_size()));
  }
  return info;
}

// The requests of one submit().
struct Submission {
  struct Progress {
    RequestId id = 0;
    // The prompt counts for that one alone, as in a response's usage.
    bool is_first_choice = false;
    bool has_token = false;
  };

  // Until the generator has them.
  std::vector<Request> requests;
  // Until then too, once it is known: what is being loaded of their prompts.
  std::optional<std::vector<std::weak_ptr<void>>> loads;
  Listener client;
  std::weak_ptr<void> ticket;
  Clock::time_point arrival = Clock::now();
  // By index, those that have not ended.
  std::map<size_t, Progress> open;
  // What the generator calls: it keeps the accounts, then calls the client.
  Listener relay;

  double age_s() const { return std::chrono::duration<double>(Clock::now() - arrival).count(); }
};

}  // namespace

class Engine::State {
 public:
  State(TpDecoder& decoder, std::optional<Tokenizer> tokenizer, Helpers helpers)
      : info(info_of(decoder)),
        helpers_(std::move(helpers)),
        scheduler_(decoder.scheduler()),
        generator_(decoder, std::move(tokenizer), helpers_.speculator) {
    read_gauges();
  }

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
    has_news_.notify_one();
  }

  void drain() {
    const std::scoped_lock lock(mutex_);
    is_draining_ = true;
    has_news_.notify_one();
  }

  bool is_draining() const {
    const std::scoped_lock lock(mutex_);
    return is_draining_;
  }

  void run() {
    try {
      while (wait_for_work()) {
        start_arrivals();
        cancel_abandoned();
        read_gauges();
        if (!generator_.is_idle()) step();
        if (helpers_.prefixes != nullptr && helpers_.prefixes->can_work()) {
          generator_.end_steps();
          // As long as a step, so that neither holds the other up by much.
          helpers_.prefixes->work(std::max<Clock::duration>(last_step_, 50ms));
        }
        started_.remove_if([](const Submission& submission) { return submission.open.empty(); });
        read_gauges();
      }
    } catch (const std::exception& error) {
      fail_all(fmt::format("the engine failed: {}", error.what()));
      throw;
    }
    generator_.finish();
  }

  Metrics metrics() const {
    const std::scoped_lock lock(mutex_);
    Metrics metrics = metrics_;
    metrics.running = std::min(metrics.running, open_requests_);
    metrics.waiting = open_requests_ - metrics.running;
    return metrics;
  }

  void count(const std::function<void(Metrics&)>& change) {
    const std::scoped_lock lock(mutex_);
    change(metrics_);
  }

  const EngineInfo info;

 private:
  // Returns false when there will be no more.
  bool wait_for_work() {
    std::unique_lock lock(mutex_);
    const auto has_work = [this] { return !inbox_.empty() || !started_.empty(); };
    if (helpers_.prefixes != nullptr && !helpers_.prefixes->is_idle()) {
      if (!helpers_.prefixes->can_work()) has_news_.wait_for(lock, 5ms, has_work);
      return true;
    }
    has_news_.wait(lock, [&] { return has_work() || is_draining_; });
    return has_work();
  }

  void step() {
    count([](Metrics& metrics) { ++metrics.steps; });
    const Clock::time_point start = Clock::now();
    generator_.step();
    last_step_ = Clock::now() - start;
    if (helpers_.prefixes != nullptr) helpers_.prefixes->note_progress();
    if (!helpers_.log) return;
    for (const std::string& line : progress_.report(
             scheduler_.sequences(), std::chrono::duration<double>(last_step_).count())) {
      helpers_.log(line);
    }
  }

  bool waits_for_prefixes(Submission& submission) const {
    if (helpers_.prefixes == nullptr) return false;
    if (!submission.loads) {
      submission.loads.emplace();
      for (const Request& request : submission.requests) {
        if (request.sampling.choice > 0) continue;
        submission.loads->push_back(helpers_.prefixes->load(request, submission.ticket));
      }
    }
    return !std::ranges::all_of(*submission.loads, &std::weak_ptr<void>::expired);
  }

  void take_inbox() {
    const std::scoped_lock lock(mutex_);
    started_.splice(started_.end(), inbox_);
  }

  void start_arrivals() {
    take_inbox();
    for (Submission& submission : started_) {
      if (submission.requests.empty()) continue;
      if (waits_for_prefixes(submission)) {
        // Or newer requests could keep taking the room.
        if (helpers_.prefixes->waits_for_room()) break;
        continue;
      }
      submission.relay = relay_for(submission);
      ++last_group_;
      for (auto& [index, progress] : submission.open) {
        submission.requests[index].owner.group = last_group_;
        progress.id =
            generator_.start(std::move(submission.requests[index]), submission.relay, index);
      }
      submission.requests.clear();
    }
  }

  void cancel_abandoned() {
    for (Submission& submission : started_) {
      while (!submission.open.empty() && submission.ticket.expired()) {
        const auto [index, progress] = *submission.open.begin();
        invariant(!submission.requests.empty() || generator_.cancel(progress.id),
                  "an open request that was started is in the generator");
        close(submission, index, &Metrics::cancelled);
      }
    }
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
    const PagePool& pool = scheduler_.pool();
    count([&](Metrics& metrics) {
      metrics.running = generator_.running();
      metrics.preemptions = scheduler_.preemptions();
      if (helpers_.prefixes != nullptr)
        metrics.loaded_prompt_tokens = helpers_.prefixes->loaded_tokens();
      metrics.used_pages = pool.used();
      metrics.cached_pages = pool.idle();
      metrics.free_pages = pool.available() - pool.idle();
    });
  }

  // Only run()'s thread touches these.
  const Helpers helpers_;
  const Scheduler& scheduler_;
  Generator generator_;
  std::list<Submission> started_;
  int64_t last_group_ = 0;
  Clock::duration last_step_{};
  serve::ReadingProgress progress_;

  mutable std::mutex mutex_;
  std::condition_variable has_news_;
  std::list<Submission> inbox_;
  int64_t open_requests_ = 0;
  bool is_draining_ = false;
  Metrics metrics_;
};

Engine::Engine(TpDecoder& decoder, std::optional<Tokenizer> tokenizer, Helpers helpers)
    : state_(std::make_unique<State>(decoder, std::move(tokenizer), std::move(helpers))) {}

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

const EngineInfo& Engine::info() const {
  return state_->info;
}

void Engine::count_response(std::string_view route, int status, bool was_invalid) {
  state_->count([&](Metrics& metrics) {
    ++metrics.responses[{std::string(route), status}];
    if (was_invalid) ++metrics.invalid;
  });
}

std::string Engine::metrics() const {
  return prometheus_text(state_->metrics());
}

}  // namespace shardlm
