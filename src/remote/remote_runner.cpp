#include "remote/remote_runner.h"

#include <fmt/format.h>
#include <algorithm>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "launch/failure.h"
#include "launch/output.h"

namespace shardlm::remote {

using namespace std::chrono_literals;

RemoteRunner::RemoteRunner(LeaderLink& link, Work work, std::function<bool()> has_same_files)
    : link_(link), work_(work), has_same_files_(std::move(has_same_files)) {
  while (latest_.shards.empty()) {
    receive();
  }
  info_ = latest_.info;
}

RequestId RemoteRunner::start(Request request, const Listener& listener, size_t index) {
  const int64_t room = info_.context - std::ssize(request.prompt);
  request.max_tokens = std::min(room, request.max_tokens.value_or(room));
  open_.emplace(next_id_, Open{std::move(request), &listener, index});
  unsent_.insert(next_id_);
  return next_id_++;
}

bool RemoteRunner::cancel(RequestId id) {
  if (open_.erase(id) == 0) return false;
  if (unsent_.erase(id) == 0) cancels_.push_back(id);
  return true;
}

void RemoteRunner::step() {
  if (takes_orders_) {
    if (is_idle()) link_.report_progress();
    if (is_time_to_regroup()) {
      release_job();
    } else {
      send_orders();
    }
  }
  receive();
}

void RemoteRunner::finish() {
  link_.dismiss();
  if (!takes_orders_) return;
  release_job();
  while (job_) {
    receive();
  }
}

RunnerMetrics RemoteRunner::metrics() const {
  RunnerMetrics metrics = job_metrics_;
  metrics.steps += earlier_.steps;
  metrics.preemptions += earlier_.preemptions;
  metrics.loaded_prompt_tokens += earlier_.loaded_prompt_tokens;
  return metrics;
}

std::vector<RankShard> RemoteRunner::shards() const {
  const std::scoped_lock lock(latest_mutex_);
  return latest_.shards;
}

bool RemoteRunner::is_time_to_regroup() {
  // A batch job is never idle, and may run for days.
  const bool may_pause = work_ == Work::batch_job || is_idle();
  if (!may_pause || !link_.is_regroup_wanted() || !has_same_files_) return false;
  if (has_same_files_()) return true;
  has_same_files_ = nullptr;
  print_notice(log_line("recovery", "the model's files have changed, so no rank is taken back"));
  return false;
}

void RemoteRunner::send_orders() {
  Orders orders{.cancels = std::exchange(cancels_, {})};
  for (const RequestId id : std::exchange(unsent_, {})) {
    const Request& request = open_.at(id).request;
    const int64_t length = std::ssize(request.prompt) + std::ssize(request.reply_so_far);
    if (length + (request.max_tokens > 0 ? 1 : 0) > latest_.info.context) {
      fail_for_context(id);
    } else {
      orders.starts.push_back({id, request, request.grammar != nullptr});
    }
  }
  if (orders.starts.empty() && orders.cancels.empty()) return;
  job_->send({Message::Kind::work, 0, encode(orders)});
}

void RemoteRunner::release_job() {
  takes_orders_ = false;
  job_->send({Message::Kind::work, 0, encode(Orders{.finishes = true})});
}

void RemoteRunner::receive() {
  if (!job_) job_ = link_.take_job();
  // The supervisor's news is rare, and is looked for after each wait.
  wakeup_.wait(job_ ? 100ms : 5ms, job_ ? job_->descriptor() : -1);
  if (!job_) return;
  const bool is_there = job_->read_some();
  while (const std::optional<Message> message = job_->next()) {
    auto report = decode<Report>(message->text);
    job_metrics_ = report.metrics;
    if (report.greeting) greet(std::move(*report.greeting));
    for (Event& event : report.events) {
      take(std::move(event));
    }
  }
  if (!is_there) leave_job();
}

void RemoteRunner::greet(Greeting greeting) {
  takes_orders_ = true;
  cancels_.clear();
  const auto ids = std::views::keys(open_);
  unsent_ = {ids.begin(), ids.end()};
  const std::scoped_lock lock(latest_mutex_);
  latest_ = std::move(greeting);
}

void RemoteRunner::leave_job() {
  job_.reset();
  takes_orders_ = false;
  earlier_ = metrics();
  job_metrics_ = {};
}

void RemoteRunner::take(Event event) {
  const auto entry = open_.find(event.id);
  // It was cancelled meanwhile.
  if (entry == open_.end()) return;
  Open& open = entry->second;
  const Listener& listener = *open.listener;
  const size_t index = open.index;
  if (event.progress) {
    // A new job starts again, which is no news until it is further than the last.
    if (event.progress->read_tokens <= open.read_tokens) return;
    open.read_tokens = event.progress->read_tokens;
    if (listener.on_progress) listener.on_progress(index, *event.progress);
    return;
  }
  link_.report_progress();
  if (event.cached_tokens) {
    open.read_tokens = std::ssize(open.request.prompt);
    open.cached_tokens = *event.cached_tokens;
    if (listener.on_read) listener.on_read(index, open.cached_tokens);
  } else if (event.prompt) {
    open.request.scores_prompt = false;
    if (listener.on_prompt) listener.on_prompt(index, std::move(*event.prompt));
  } else if (event.token) {
    open.request.reply_so_far.push_back({event.token->id, event.token->logprob});
    if (listener.on_token) listener.on_token(index, *event.token, event.text);
  } else if (event.error) {
    fail(event.id, *event.error);
  } else if (event.completion->finish_reason == FinishReason::length &&
             std::ssize(event.completion->tokens) < open.request.max_tokens) {
    fail_for_context(event.id);
  } else {
    event.completion->cached_tokens = open.cached_tokens;
    open_.erase(entry);
    listener.on_finish(index, std::move(*event.completion));
  }
}

void RemoteRunner::fail(RequestId id, const std::string& message) {
  const Open open = std::move(open_.extract(id).mapped());
  if (!open.listener->on_error) throw std::runtime_error(message);
  open.listener->on_error(open.index, message);
}

// Cutting the reply there would pass for its true end.
void RemoteRunner::fail_for_context(RequestId id) {
  const std::string message = fmt::format(
      "the model no longer fits the ranks that remain: they have memory for a context of only {} "
      "tokens, which a prompt and its reply outgrow",
      latest_.info.context);
  if (work_ == Work::server) return fail(id, message);
  // As a line's result it would be there for good.
  throw Failure(
      exit_failure,
      message + (work_ == Work::batch_job ? ". With more ranks, go on with --resume" : ""));
}

}  // namespace shardlm::remote
