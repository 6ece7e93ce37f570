#include "comm/profile.h"

#include <chrono>

namespace shardlm {
namespace {

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Profile::Span::Span(Profile& profile, std::string_view name, Scope scope)
    : profile_(profile),
      name_(name),
      scope_(scope),
      thread_(std::this_thread::get_id() == profile.computing_thread_ ? 0 : 1),
      is_outermost_(profile.open_spans_[thread_]++ == 0),
      start_ns_(now_ns()) {}

Profile::Span::~Span() {
  --profile_.open_spans_[thread_];
  if (!is_outermost_) return;
  const TimedCall call{
      .thread = thread_, .start_ns = start_ns_, .duration_ns = now_ns() - start_ns_};
  if (thread_ != 0) {
    profile_.record(overlapped_part, name_, call);
  } else {
    profile_.record(scope_ == Scope::model_part ? profile_.part_ : "", name_, call);
  }
}

Profile::Profile(int64_t most_calls)
    : most_calls_(most_calls), start_ns_(now_ns()), idle_since_ns_(start_ns_) {
  calls_.reserve(most_calls);
}

void Profile::begin_phase(std::string_view phase) {
  const std::scoped_lock lock(mutex_);
  const int64_t time_ns = now_ns();
  add_to_total({phase_, "", between_calls}, time_ns - idle_since_ns_);
  idle_since_ns_ = time_ns;
  phase_ = phase;
  part_ = "";
}

void Profile::record(std::string_view part, std::string_view name, TimedCall call) {
  const std::scoped_lock lock(mutex_);
  if (call.thread == 0) {
    add_to_total({phase_, "", between_calls}, call.start_ns - idle_since_ns_);
    idle_since_ns_ = call.start_ns + call.duration_ns;
  }
  call.operation = add_to_total({phase_, part, name}, call.duration_ns);
  if (std::ssize(calls_) < most_calls_) {
    calls_.push_back(call);
  } else {
    ++calls_left_out_;
  }
}

int32_t Profile::add_to_total(const Operation& operation, int64_t duration_ns) {
  const auto [place, is_new] = places_.try_emplace(operation, totals_.size());
  if (is_new) totals_.push_back({operation});
  OperationTotal& total = totals_[place->second];
  ++total.calls;
  total.duration_ns += duration_ns;
  return place->second;
}

}  // namespace shardlm
