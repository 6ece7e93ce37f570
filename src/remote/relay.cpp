#include "remote/relay.h"

#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "remote/messages.h"
#include "runtime/host_cpus.h"
#include "serve/work_queue.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/end_tokens.h"

namespace shardlm::remote {
namespace {

constexpr size_t most_kept_grammars = 32;

class Relay {
 public:
  Relay(RankLink& link, Runner& runner, std::span<const ServedModel> models);

  void run(const std::string& description);

 private:
  using Grammar = std::shared_future<std::shared_ptr<const GrammarMatcher>>;

  // These four are for the other threads, so that no step waits for a grammar.
  void read_orders(const std::stop_token& stop);
  const Grammar& grammar_for(const Request& request);
  void prepare(std::vector<Start> starts, const Grammar& grammar);
  void post(std::function<void()> task);

  void check_context() const;
  void take_posted();
  void begin(Start start, const Grammar& grammar);
  void cancel(RequestId id);
  void end(Event event);
  void report();

  RankLink& link_;
  Runner& runner_;
  Listener listener_;
  std::vector<Tokenizer> tokenizers_;
  std::vector<GrammarCompiler> grammar_compilers_;
  // The runner's id of each open request, once that has its grammar.
  std::map<RequestId, std::optional<RequestId>> open_;
  Report report_;
  bool is_finishing_ = false;

  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
  // The reader's: of some forms, by their adapter and encoding.
  std::map<std::pair<AdapterId, std::string>, Grammar> grammars_;
  SizedQueues compilers_;
  std::jthread reader_;
};

Relay::Relay(RankLink& link, Runner& runner, std::span<const ServedModel> models)
    : link_(link), runner_(runner), compilers_(small_schema_bytes) {
  for (const ServedModel& model : models) {
    tokenizers_.push_back(model.tokenizer);
    grammar_compilers_.emplace_back(model.tokenizer, runner.info().vocabulary,
                                    read_reply_defaults(model.text, model.tokenizer).eos_ids);
  }
  const auto id_of = [](size_t index) { return static_cast<RequestId>(index); };
  listener_ = {.on_progress =
                   [=, this](size_t index, PromptProgress progress) {
                     report_.events.push_back({.id = id_of(index), .progress = progress});
                   },
               .on_read =
                   [=, this](size_t index, int64_t cached_tokens) {
                     report_.events.push_back({.id = id_of(index), .cached_tokens = cached_tokens});
                   },
               .on_prompt =
                   [=, this](size_t index, std::vector<ScoredToken> tokens) {
                     report_.events.push_back({.id = id_of(index), .prompt = std::move(tokens)});
                   },
               .on_token =
                   [=, this](size_t index, const ScoredToken& token, std::string_view text) {
                     report_.events.push_back(
                         {.id = id_of(index), .token = token, .text = std::string(text)});
                   },
               .on_finish =
                   [=, this](size_t index, Completion completion) {
                     end({.id = id_of(index), .completion = std::move(completion)});
                   },
               .on_error =
                   [=, this](size_t index, const std::string& message) {
                     end({.id = id_of(index), .error = message});
                   }};
  reader_ = std::jthread(std::bind_front(&Relay::read_orders, this));
}

void Relay::run(const std::string& description) {
  check_context();
  link_.report_ready();
  report_.greeting = {runner_.info(), runner_.shards(), description};
  while (true) {
    take_posted();
    report();
    if (is_finishing_) break;
    runner_.step();
  }
  while (!open_.empty()) {
    cancel(open_.begin()->first);
  }
}

// A host that returns with little memory would shorten what the job without it had.
void Relay::check_context() const {
  const int64_t context = runner_.info().context;
  const auto recalled = [&](const char* key) {
    return std::stoll(link_.recall(key).value_or(std::to_string(context)));
  };
  const int64_t first = recalled("first context");
  if (link_.history().is_regroup && context < std::min<int64_t>(first, recalled("last context"))) {
    throw InputError("with the ranks that came back, memory limits the context to {} tokens",
                     context);
  }
  link_.remember("first context", std::to_string(first));
  link_.remember("last context", std::to_string(context));
}

void Relay::read_orders(const std::stop_token& stop) {
  Channel& leader = link_.leader.value();
  // Once it breaks, the supervisor is about to end this process.
  while (!stop.stop_requested() && leader.is_intact()) {
    const std::optional<Message> message = leader.receive(std::chrono::milliseconds(100));
    if (!message) continue;
    auto orders = decode<Orders>(message->text);
    // A group's requests start together, as they would have in the engine.
    std::map<std::pair<int64_t, const Grammar*>, std::vector<Start>> alike;
    if (grammars_.size() > most_kept_grammars) grammars_.clear();
    std::vector<RequestId> ids;
    for (Start& start : orders.starts) {
      ids.push_back(start.id);
      const Grammar* grammar = start.has_grammar ? &grammar_for(start.request) : nullptr;
      alike[{start.request.owner.group, grammar}].push_back(std::move(start));
    }
    post([this, ids, cancels = orders.cancels, finishes = orders.finishes] {
      for (const RequestId id : ids) {
        open_[id];
      }
      for (const RequestId id : cancels) {
        cancel(id);
      }
      is_finishing_ = finishes;
    });
    if (orders.finishes) return;
    for (auto& [key, starts] : alike) {
      prepare(std::move(starts), key.second != nullptr ? *key.second : Grammar());
    }
  }
}

const Relay::Grammar& Relay::grammar_for(const Request& request) {
  Grammar& grammar = grammars_[{request.owner.adapter, encode(*request.form)}];
  if (grammar.valid()) return grammar;
  const GrammarCompiler& compiler = grammar_compilers_.at(request.owner.adapter);
  return grammar = std::async(std::launch::deferred, [&compiler, form = request.form] {
           return std::make_shared<const GrammarMatcher>(compiler.compile(*form).value());
         });
}

void Relay::prepare(std::vector<Start> starts, const Grammar& grammar) {
  const size_t bytes = grammar.valid() ? starts.front().request.form->schema_bytes() : 0;
  auto task = [this, starts = std::move(starts), grammar]() mutable {
    if (grammar.valid()) grammar.wait();
    post([this, starts = std::move(starts), grammar]() mutable {
      for (Start& start : starts) {
        begin(std::move(start), grammar);
      }
    });
  };
  if (grammar.valid()) {
    compilers_.post(bytes, std::move(task));
  } else {
    task();
  }
}

void Relay::post(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  posted_.push_back(std::move(task));
  runner_.wake();
}

void Relay::take_posted() {
  std::unique_lock lock(mutex_);
  const std::vector<std::function<void()>> tasks = std::exchange(posted_, {});
  lock.unlock();
  for (const auto& task : tasks) {
    task();
  }
}

void Relay::begin(Start start, const Grammar& grammar) {
  const auto entry = open_.find(start.id);
  if (entry == open_.end()) return;
  Request& request = start.request;
  if (!tokenizers_.empty()) request.tokenizer = tokenizers_.at(request.owner.adapter);
  try {
    if (grammar.valid()) request.grammar = grammar.get();
  } catch (const std::exception& error) {
    return end({.id = start.id, .error = error.what()});
  }
  entry->second = runner_.start(std::move(request), listener_, start.id);
}

void Relay::cancel(RequestId id) {
  const auto entry = open_.extract(id);
  if (entry && entry.mapped()) runner_.cancel(*entry.mapped());
}

void Relay::end(Event event) {
  open_.erase(event.id);
  report_.events.push_back(std::move(event));
}

void Relay::report() {
  const RunnerMetrics metrics = runner_.metrics();
  if (!report_.greeting && report_.events.empty() && metrics == report_.metrics) return;
  report_.metrics = metrics;
  link_.leader->send({Message::Kind::work, 0, encode(report_)});
  report_ = {.metrics = metrics};
}

}  // namespace

void relay_requests(RankLink& link, const Rank& rank, Runner& runner,
                    std::span<const ServedModel> models, const std::string& job_description) {
  // Its threads start out with this one's cores.
  use_all_cores(rank.placement);
  Relay relay(link, runner, models);
  use_first_core(rank.placement);
  relay.run(job_description);
}

}  // namespace shardlm::remote
