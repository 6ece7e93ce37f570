#include "serve/http/exchange.h"

#include <utility>

namespace shardlm::http {

std::string event_text(std::string_view data, std::string_view name) {
  std::string text;
  if (!name.empty()) text.append("event: ").append(name).append("\n");
  return text.append("data: ").append(data).append("\n\n");
}

template <class Change>
void Exchange::update(const Change& change) {
  const std::scoped_lock lock(mutex_);
  if (!wake_ || has_failed_) return;
  change();
  if (!std::exchange(woken_, true)) wake_();
}

void Exchange::respond(Response response) {
  update([&] { output_.response = std::move(response); });
}

void Exchange::start_events() {
  update([&] { output_.streams = true; });
}

void Exchange::set_event_style(EventStyle style) {
  const std::scoped_lock lock(mutex_);
  style_ = std::move(style);
}

void Exchange::send_event(std::string_view data, std::string_view name) {
  update([&] {
    if (output_.events.size() > max_backlog_bytes_) {
      output_.overflowed = true;
    } else {
      output_.events += style_.event(data, name);
    }
  });
}

void Exchange::end_events() {
  update([&] { output_.ended = true; });
}

void Exchange::fail(Response error) {
  update([&] {
    has_failed_ = true;
    if (output_.response || output_.ended) return;
    if (output_.streams) {
      output_.events += style_.error(error);
      output_.ended = true;
      output_.error_status = error.status;
    } else {
      output_.response = std::move(error);
    }
  });
}

void Exchange::set_usage(Usage usage) {
  const std::scoped_lock lock(mutex_);
  if (!usage_ || usage.completion_tokens + usage.cached_tokens >=
                     usage_->completion_tokens + usage_->cached_tokens) {
    usage_ = usage;
  }
}

std::optional<Usage> Exchange::usage() const {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

void Exchange::hold(std::shared_ptr<void> work) {
  const std::scoped_lock lock(mutex_);
  if (wake_) work_.swap(work);
}

bool Exchange::closed() const {
  const std::scoped_lock lock(mutex_);
  return !wake_;
}

Exchange::Output Exchange::take(bool after_silence) {
  const std::scoped_lock lock(mutex_);
  woken_ = false;
  if (!output_.response && !output_.streams) return {};
  if (after_silence && output_.streams && output_.events.empty() && !output_.ended) {
    output_.events = style_.keep_alive();
  }
  return std::exchange(output_, {.streams = output_.streams});
}

EventStyle Exchange::event_style() const {
  const std::scoped_lock lock(mutex_);
  return style_;
}

void Exchange::close() {
  // Dropped after the lock, as it may take locks of its own.
  std::shared_ptr<void> work;
  const std::scoped_lock lock(mutex_);
  wake_ = nullptr;
  output_ = {};
  work.swap(work_);
}

}  // namespace shardlm::http
