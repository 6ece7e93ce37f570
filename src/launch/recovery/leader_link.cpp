#include "launch/recovery/leader_link.h"

#include <sys/socket.h>

#include <utility>

#include "launch/watch/sockets.h"

namespace shardlm {

std::shared_ptr<Channel> LeaderLink::take_job() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  return std::exchange(is_job_new_, false) ? job_ : nullptr;
}

RecoveryStatus LeaderLink::status() const {
  const std::scoped_lock lock(mutex_);
  return status_;
}

Channel LeaderLink::begin_job() {
  auto [own, ranks] = channel_pair();
  const std::scoped_lock lock(mutex_);
  job_ = std::make_shared<Channel>(std::move(own));
  is_job_new_ = true;
  return std::move(ranks);
}

void LeaderLink::end_job() {
  const std::scoped_lock lock(mutex_);
  is_regroup_wanted_ = false;
  // Closing would not end a send to a frozen rank.
  if (job_) shutdown(job_->descriptor(), SHUT_RDWR);
  job_.reset();
}

void LeaderLink::fail(std::exception_ptr failure) {
  end_job();
  const std::scoped_lock lock(mutex_);
  failure_ = std::move(failure);
}

void LeaderLink::publish(RecoveryStatus status) {
  const std::scoped_lock lock(mutex_);
  status_ = std::move(status);
}

}  // namespace shardlm
